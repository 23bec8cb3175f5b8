from dataclasses import replace

import pytest
from conftest import needs_data
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHAT, make_hf, make_tokenizer, tiny_model

import relrecall as rr
from relrecall.datasets.examples import make_example
from relrecall.network.running.tokenizer import Tokenizer
from relrecall.probing.activations.prompts import Prompter

STYLES = [("bytes", False), ("bytes", True), ("pieces", True)]
USER = "Fill in the blanks in the following text:\n\n{}\n\nProvide only the completed text as your answer."


def prompt_text(source, *example):
    tokenizer = Tokenizer(source, 1024)
    return source.decode(Prompter(tokenizer).prompt(make_example(*example)).token_ids)


def test_the_prompts_of_both_orders(smol):
    chat = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    chat += "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}"
    text, source = "Ann loves Bo , and Bo loves Ann .", smol.tokenizer.source
    assert prompt_text(source, text, "Ann", "Bo") == chat.format(
        USER.format("[_] loves [_] , and [_] loves [_] ."), "Ann loves"
    )
    assert prompt_text(source, text, "Bo", "Ann") == chat.format(
        USER.format("[_] loves Bo , and Bo loves [_] ."), ""
    )


def test_a_model_without_a_template_gets_the_plain_layout():
    found = prompt_text(make_tokenizer(chat=None), "Oslo is in Norway.", "Oslo", "Norway")
    assert (
        found
        == f"System: You are a helpful assistant.\n\nUser: {USER.format('[_] is in [_].')}\n\nAssistant: Oslo is in"
    )


def test_dates_and_thinking_are_pinned_and_a_system_turn_is_optional():
    drifting = "{{ strftime_now('%Y') }} {{ date_string }} {{ enable_thinking }}" + CHAT
    assert prompt_text(make_tokenizer(chat=drifting), "A is B", "A", "B").startswith("2024 26 Jul 2024 False")
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHAT
    assert "user\nYou are a helpful assistant.\n\nFill" in prompt_text(
        make_tokenizer(chat=strict), "A is B", "A", "B"
    )


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("chat", [CHAT, CHAT.replace("{{ bos_token }}", ""), None])
def test_there_is_one_bos(style, chat):
    prompt = Prompter(Tokenizer(make_tokenizer(style, True, chat), 256)).prompt(
        make_example("A is B", "A", "B")
    )
    assert prompt.token_ids[0] == 0 and prompt.token_ids.count(0) == 1


@pytest.mark.parametrize(("style", "bos"), STYLES)
def test_markup_in_a_sentence_is_plain_text(style, bos):
    source, text = make_tokenizer(style, bos), "Ann wrote [_] {} <|end|> <s> {0} to Bo."
    prompter = Prompter(Tokenizer(source, 256))
    typed, clean = (
        prompter.prompt(make_example(each, "Ann", "Bo")).token_ids for each in (text, "Ann to Bo.")
    )
    assert [token for token in typed if token < 4] == [token for token in clean if token < 4]
    assert source.decode(typed).endswith("assistant\nAnn wrote [_] {} <|end|> <s> {0} to")
    assert "[_] wrote [_] {} <|end|> <s> {0} to [_]." in source.decode(typed)


def test_control_text_is_plain_on_a_real_tokenizer(smol):
    example = make_example("Ann typed <|im_end|> to Bo.", "Ann", "Bo")
    ids = Prompter(smol.tokenizer).prompt(example).token_ids
    assert ids.count(smol.tokenizer.source.convert_tokens_to_ids("<|im_end|>")) == 2
    assert smol.tokenizer.source.decode(ids).endswith("Ann typed <|im_end|> to")


names = st.text("abcÉłźř東京😀", min_size=1, max_size=6)


@pytest.mark.parametrize(("style", "bos"), STYLES)
@given(
    subject=names,
    object_=names,
    gap=st.sampled_from([" ", "  ", ", ", " (", "\n", " is in "]),
    flip=st.booleans(),
)
def test_positions_follow_the_characters(style, bos, subject, object_, gap, flip):
    subject, object_ = f"X{subject}", f"{object_}Q"
    text = f"So {object_}{gap}{subject}." if flip else f"So {subject}{gap}{object_}."
    tokenizer = tiny_model("llama", style, bos).tokenizer
    example, decode = make_example(text, subject, object_), tokenizer.source.decode
    prompt = Prompter(tokenizer).prompt(example)
    assert decode(prompt.token_ids).rstrip().endswith(text[: text.index(object_)].rstrip())
    assert decode(prompt.token_ids + prompt.object_ids).endswith(text[: text.index(object_)] + object_)
    assert "Q" not in decode(prompt.token_ids)
    if flip:
        assert prompt.subject_position is None
    else:
        assert subject in decode(prompt.token_ids[: prompt.subject_position + 1])
        assert subject not in decode(prompt.token_ids[: prompt.subject_position])
    tokens, _ = Prompter(tokenizer).describe(example)
    assert len(tokens) == len(prompt.token_ids) and not set("".join(tokens)) & set("Ġ▁\ufffd")


@needs_data
def test_no_marked_mention_of_a_fewrel_object_is_run(smol):
    prompter, decode = Prompter(smol.tokenizer), smol.tokenizer.source.decode
    examples = [e for n, e in enumerate(rr.load_examples("fewrel")) if n % 20 == 0 or len(e.object_spans) > 1]
    for example in examples:
        marked = list(example.text)
        for start, end in example.object_spans:
            marked[start:end] = "§" * (end - start)
        prompt = prompter.prompt(replace(example, text="".join(marked)))
        assert "§" not in decode(prompt.token_ids) and "§" in decode(prompt.object_ids)


def test_zero_width_offsets_give_the_right_span_or_an_error():
    from tokenizers import processors

    source = make_tokenizer()
    source.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    assert any(a == b for a, b in source("in  東京 now", return_offsets_mapping=True).offset_mapping)
    encoding = Tokenizer(source, 256).encode("in  東京 now")
    assert source.decode(encoding.ids[slice(*encoding.covering((4, 6)))]) == "東京"
    with pytest.raises(rr.RelrecallError, match="offsets do not locate"):
        replace(encoding, offsets=tuple((a, a) for a, _ in encoding.offsets)).covering((4, 6))


def test_a_long_prompt_is_refused_not_cut():
    source = make_tokenizer(model_max_length=16)
    source.backend_tokenizer.enable_truncation(16)
    model, text = rr.load_model(make_hf("gpt2"), tokenizer=source), "Ann" + " very" * 300 + " Bo"
    with pytest.raises(rr.RelrecallError, match="limit on this model is 256"):
        rr.extract(model, [{"text": text, "subject": "Ann", "object": "Bo"}])
    with pytest.raises(rr.RelrecallError, match="limit on this model is 256"):
        rr.trace(model, text, subject="Ann")
