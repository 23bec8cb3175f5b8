"""What `diagnose` says when a template fails for all, or an object leads for anyone. On GPT-2."""

import relrecall as rr

CAPITALS = dict(
    France="Paris", Japan="Tokyo", Egypt="Cairo", Russia="Moscow", Spain="Madrid", Greece="Athens"
)


def capitals(template):
    rows = [{"subject": land, "object": city, "relation": "capital"} for land, city in CAPITALS.items()]
    return rr.load_facts(rows, templates=[template])


def test_a_template_that_fails_for_every_subject_is_posed_with_the_other_facts(gpt2):
    facts = capitals("The capital of [X] is")
    assert not len(rr.knowledge(gpt2, facts).known())
    found = rr.diagnose(gpt2, facts, subjects=["Japan", "Spain"]).facts
    assert "unclear" not in set(found["cause"]) and list(found["posed_rank"]) == [1, 1]
    for row in found.itertuples():
        assert row.posed_prompt.count("\n") == 3 and row.object not in row.posed_prompt


def test_an_object_that_leads_for_any_subject_was_not_extracted(gpt2):
    def diagnosed(words):
        """Block 9 writes " Paris" after these words, and the last block writes " Peru" over it."""
        paris, peru = (gpt2.lens.W_U[:, gpt2.tokenizer.encode(word).ids[-1]] for word in (" Paris", " Peru"))
        early = rr.Steer(9, 100 * paris, token=words)
        edited = gpt2.with_edits(early, rr.Steer(11, 400 * peru, token=rr.Span("last")))
        return rr.diagnose(edited, capitals("[X] has the capital")[:1]).facts.iloc[0]

    for_one, for_all = diagnosed("France has the capital"), diagnosed("has the capital")
    assert (for_one.lens_rank, for_one.lens_guessable, for_one.cause) == (
        1,
        False,
        "extracted, then outvoted",
    )
    assert (for_all.lens_rank, for_all.lens_guessable, for_all.cause) == (1, True, "unclear")


def test_the_page_explains_each_cause_and_quotes_whole_lines(gpt2):
    result = rr.diagnose(gpt2, capitals("[X]:"), subjects="Japan")
    assert 'After 3 solved examples and "Japan:" it has rank' in result.facts["evidence"][0]
    page = result._repr_html_()
    assert "What each cause means" in page and "\\n" not in result.facts["evidence"][0]


def test_the_made_up_subject_replaces_one_that_the_template_joins_to_a_word(gpt2):
    paris, peru = (gpt2.lens.W_U[:, gpt2.tokenizer.encode(word).ids[-1]] for word in (" Paris", " Peru"))
    last = rr.Span("last")
    edited = gpt2.with_edits(rr.Steer(9, 100 * paris, token=last), rr.Steer(11, 400 * peru, token=last))
    assert rr.diagnose(edited, capitals("[X]s capital is")[:1]).facts["lens_guessable"][0]


def test_an_edit_on_a_facts_own_span_also_acts_in_its_posed_prompts(gpt2):
    facts = [
        rr.Fact(land, city, "capital", f"The capital of {land} is the city of", spans={"noun": "city of"})
        for land, city in CAPITALS.items()
    ]
    peru = 400 * gpt2.lens.W_U[:, gpt2.tokenizer.encode(" Peru").ids[-1]]
    by_span, by_text = (
        rr.diagnose(gpt2.with_edits(rr.Steer(11, peru, token=token)), facts, subjects="Japan").facts
        for token in (rr.Span("noun"), "city of")
    )
    assert by_span["posed_rank"][0] == by_text["posed_rank"][0] > 1
