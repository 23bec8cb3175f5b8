"""Slots, turns, what stands before an answer, and a chat model's own reply."""

from dataclasses import replace

import pytest
import torch
from tiny import assert_near, hf_logits, make_hf, make_tokenizer

import relrecall as rr
from relrecall.models.model import runner_of
from relrecall.questions.asking import ask
from relrecall.questions.framing import Framing

FACT = rr.Fact(
    "Oslo",
    "Norway",
    "r",
    "The city is Oslo, in",
    context="Oslo is in Peru.",
    rival="Peru",
    spans={"kind": "city"},
)
OPENED = [dict(role="user", content="{prompt}"), dict(role="assistant", content="")]
CAPITALS = rr.load_facts(
    [
        dict(subject="France", object="Paris", rival="Rome", relation="r"),
        dict(subject="Japan", object="Tokyo", rival="Lima", relation="r"),
    ],
    templates="What is the capital of [X]?",
)


def chat_of(*turns):
    return "<s>" + "<|end|>\n".join(f"<|user|>{role}\n{content}" for role, content in turns)


def posed(model, source, chat, subject=None, target=None, **framing):
    runner = runner_of(model)
    (question,) = ask(runner, Framing.of(runner, chat=chat, **framing), source, subject, target).questions
    return question


def words(model, question, span):
    return model.tokenizer.decode([question.ids[token] for token in question.spans[span]]).strip()


@pytest.mark.parametrize(
    ("chat", "turns"),
    [
        ("Answer.", [("user", "Oslo is in Peru. Answer.")]),
        ("{context}\n\nWhere is {subject}?", [("user", "Oslo is in Peru.\n\nWhere is Oslo?")]),
        ("Which {kind}? {{kind}} {context}", [("user", "Which city? {kind} Oslo is in Peru.")]),
        (
            [dict(role="system", content="Trust this: {context}"), dict(role="user", content="Go on.")],
            [("system", "Trust this: Oslo is in Peru."), ("user", "Go on.")],
        ),
    ],
)
def test_slots_are_filled_and_spans_follow_their_text(model, chat, turns):
    text = chat_of(*turns, ("assistant", FACT.prompt))
    question = posed(model, [FACT], chat)
    assert question.text == text
    assert (words(model, question, "context"), words(model, question, "rival")) == (FACT.context, "Peru")
    assert words(model, question, "subject").split() == ["Oslo"] * (1 + ("{subject}" in str(chat)))
    assert words(model, question, "kind").split() == ["city"] * (1 + ("{kind}" in str(chat)))
    assert_near(model.with_framing(chat=chat).logits([FACT])[0], hf_logits(make_hf("llama"), text))

    other = question.reworded(model.tokenizer, dict.fromkeys(question.mentions, "Buenos Aires"))
    assert (words(model, other, "context"), words(model, other, "rival")) == (FACT.context, "Peru")


def test_after_a_system_turn_the_prompt_and_its_context_are_the_users(model):
    chat = [dict(role="system", content="Be brief.")]
    text = chat_of(("system", "Be brief."), ("user", f"{FACT.context} {FACT.prompt}"), ("assistant", ""))
    assert_near(model.logits([FACT], chat=chat)[0], hf_logits(make_hf("llama"), text))


def test_an_empty_slot_leaves_no_label_and_no_blanks(model):
    for chat in (
        "{context}\n\nGo on.",
        "Go on. {context}",
        "Passage: {context}\nGo on.",
        "Go on.\nHint:\n{context}",
    ):
        assert posed(model, [FACT], chat, context=False).text == chat_of(
            ("user", "Go on."), ("assistant", FACT.prompt)
        )


def test_an_opening_of_the_assistants_leaves_its_last_space_to_the_answer(model):
    question = posed(
        model, "Where is Oslo?", [OPENED[0], dict(role="assistant", content="In ")], target="Norway"
    )
    assert question.text.endswith("\nIn") and model.tokenizer.decode(question.target) == " Norway"


def test_a_study_with_slots_is_repaired_in_the_prompts_that_it_ran(model):
    runner, framing = runner_of(model), Framing(True, "{context} Where is {subject}?")
    for fact in (FACT, replace(FACT, context=None)):
        (question,) = framing.of_fact(runner, rr.load_facts([fact]), fact)
        again = framing.recovered(runner, question.text, fact.subject)
        assert (again.ids, again.mentions, again.context) == (
            question.ids,
            question.mentions,
            question.context,
        )


def test_a_facts_prompt_may_be_messages(model):
    def fact(question):
        turns = [("system", "Be brief."), ("user", question), ("assistant", "It is in")]
        return replace(FACT, prompt=[dict(role=role, content=text) for role, text in turns], spans={})

    for content, filled in (
        ("Where is Oslo?", "Oslo is in Peru. Where is Oslo?"),
        ("Where is Oslo? Hint: {context}", "Where is Oslo? Hint: Oslo is in Peru."),
    ):
        question = posed(model, [fact(content)], False)
        assert question.text == chat_of(("system", "Be brief."), ("user", filled), ("assistant", "It is in"))
        assert [words(model, question, span) for span in ("subject", "context")] == ["Oslo", FACT.context]
        assert model.tokenizer.decode(question.target) == " Norway"
        assert rr.conflict(model, [fact(content)], explain=False).facts["prompt"][0] == question.text
    with pytest.raises(rr.RelrecallError, match="cannot do with messages"):
        rr.diagnose(model, [fact("Where is Oslo?")])


def test_a_typed_prompts_slots_are_filled_from_its_subject_or_refused(model):
    question = posed(model, "It is in", "Where is {subject}?", "Oslo", "Norway")
    assert question.text == chat_of(("user", "Where is Oslo?"), ("assistant", "It is in"))
    assert posed(model, "{subject} is in", False, "Oslo", "Norway").text == "Oslo is in"
    for prompt, chat, message in (
        ("It is in", "Where is {subject}?", "Nothing fills {subject}.*subject="),
        ("It is in", "{context} Where?", "Nothing fills {context}"),
        ("{context} It is in", False, "Nothing fills {context}"),
        ([FACT], "{passage} Where?", "Nothing fills {passage}.*The slots are"),
        ([replace(FACT, context=None)], "{context} Where?", "no fact has one"),
    ):
        with pytest.raises(rr.RelrecallError, match=message):
            rr.logit_lens(model, prompt, chat=chat)


@pytest.mark.parametrize(
    ("turn", "asking", "before", "answer"),
    [
        ("{{ m.content }}{{ '[/Q]' if m.role == 'user' }}", "", "Oslo?[/Q]", "Norway"),
        ("<{{ m.role }}>\n{{ m.content }}", "<assistant>", "<user>\nOslo?<assistant>\n", "Norway"),
        ("{{ m.role }}: {{ m.content }}\n", "assistant: ", "user: Oslo?\nassistant:", " Norway"),
        (
            "<{{ m.role }}>{{ '<final>' if m.role != 'user' }}{{ m.content }}",
            "<assistant>",
            "<user>Oslo?<assistant><final>",
            "Norway",
        ),
        ("<{{ m.role }}>{{ m.content }}", "<assistant><think>\n", "<user>Oslo?<assistant>", "Norway"),
    ],
)
def test_the_template_says_what_stands_before_the_answer(turn, asking, before, answer):
    template = (
        f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{asking}{{% endif %}}"
    )
    hf, tokenizer = make_hf("llama"), make_tokenizer(chat=template)
    model = rr.load_model(hf, tokenizer=tokenizer)
    question = posed(model, "Oslo?", OPENED, target="Norway")
    assert (question.text, model.tokenizer.decode(question.target)) == (before, answer)
    ids, start = torch.tensor(tokenizer(before + answer).input_ids), len(tokenizer(before).input_ids)
    expected = (
        make_hf("llama")(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None])
    )
    table = rr.knowledge(model, [rr.Fact("Oslo", "Norway", "", "Oslo?")], chat=True).prompts
    assert table["log_probability"][0] == pytest.approx(expected.sum().item(), abs=1e-3)


@pytest.fixture
def replying(monkeypatch, cache):
    """Makes any model give these replies, by the subject that it is asked about."""

    def script(**replies):
        def generate(runner, paths, length):
            texts = [runner.tokenizer.decode(path.ids) for path in paths]
            return [next(reply for subject, reply in replies.items() if subject in text) for text in texts]

        monkeypatch.setattr("relrecall.questions.replies.generate", generate)

    return script


@pytest.mark.parametrize(
    ("reply", "opening", "answer", "is_right"),
    [
        ("Paris.", "", "Paris", True),
        ("France's capital is **Paris**.", "France's capital is **", "Paris", True),
        ("It is paris", "It is", " Paris", True),
        ("It is Rome, not Paris.", "It is", " Paris", False),
        ("It is Tokyo.", "It is", " Paris", False),
    ],
)
def test_a_question_is_read_where_the_reply_names_its_first_answer(
    model, replying, reply, opening, answer, is_right
):
    replying(France=reply)
    question = posed(model, CAPITALS[:1], True)
    assert question.text == chat_of(("user", "What is the capital of France?"), ("assistant", opening))
    assert model.tokenizer.decode(question.target) == answer
    assert len(question.mentions) == 1 + ("France" in opening)
    (row,) = rr.knowledge(model, CAPITALS[:1], chat=True).prompts.itertuples()
    assert (row.reply, row.is_top, row.in_context) == (reply, is_right, False)
    whole = rr.logit_lens(model, CAPITALS[:1], chat=True).facts["whole_probability"][0]
    assert row.probability == pytest.approx(whole, rel=1e-3)


def test_a_reply_that_only_restates_the_subject_names_no_answer(model, replying):
    facts = [rr.Fact(name, name, name, f"What is the capital of {name}?") for name in ("Monaco", "Djibouti")]
    replying(Monaco="The capital of Monaco is Nice.", Djibouti="The capital of Djibouti is Djibouti.")
    assert list(rr.knowledge(model, facts, chat=True).prompts["is_top"]) == [False, True]


def test_an_answer_that_never_stands_there_is_not_followed(model, replying):
    replying(France="It is Paris.", Japan="I cannot say.")
    with pytest.warns(UserWarning, match="1 of 2 facts .* names no answer"):
        assert list(rr.logit_lens(model, CAPITALS, chat=True).facts["subject"]) == ["France"]
    for refused in (
        lambda: rr.logit_lens(model, CAPITALS[1:], chat=True),
        lambda: rr.trace(model, "And Japan?", subject="Japan", target="Tokyo", chat=True),
        lambda: rr.diagnose(model, CAPITALS, chat=True),
        lambda: rr.fit_lre(model, CAPITALS, layer=0, chat=True),
    ):
        with pytest.raises(rr.RelrecallError, match="Open the assistant's turn"):
            refused()
    table = rr.conflict(model, CAPITALS, chat=True).facts
    assert table[["known", "follows"]].to_numpy().tolist() == [[True, "memory"], [False, "neither"]]
    assert list(table["logit_diff"].isna()) == [False, True]


def test_a_real_chat_model_is_judged_by_its_reply(smol):
    table = rr.knowledge(smol, CAPITALS, chat=True).prompts
    assert table["reply"][0] == "The capital of France is Paris." and table["is_top"].all()
    opened = rr.knowledge(
        smol,
        rr.load_facts(CAPITALS, templates="The capital of [X] is"),
        chat="What is the capital of {subject}?",
    )
    assert list(table["probability"]) == pytest.approx(list(opened.prompts["probability"]), rel=1e-3)
