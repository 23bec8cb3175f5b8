"""Findings in words, on GPT-2."""

import relrecall as rr


def test_a_real_facts_story_is_made_of_its_parts(gpt2):
    result = rr.dissect(gpt2, "Paris is the capital of", subject="Paris", samples=2)
    story, (head,) = " ".join(result.story.values()), result.direct_effects.top_heads(1).itertuples()
    subject = result.knockout.change["subject"]
    assert (
        "probability of 0.33" in story
        and f"{head.layer}.{head.head} with {head.effect:+.2f}, most of all from the subject" in story
    )
    assert (
        f"subject costs most around layer {int(subject.argmin())}: {-subject.min():.0%} of the" in story
        and "the relation is needed most at earlier layers" in story
    )
    restored, severed = (
        result.traces["resid"].indirect_effect[1],
        result.traces["mlp severed"].indirect_effect[0],
    )
    last = max(layer for layer, effect in enumerate(restored) if effect >= restored.max() / 2)
    assert (
        f"Layer {last} is the last with half of that or more. Below it, {restored[:last].mean():+.3f} comes back on "
        f"average: {severed[:last].mean():+.3f}" in story
    )
    assert "The subject is one token" in story
    assert all(part.settings["bos"] for part in (result.lens, result.knowledge, *result.traces.values()))
    assert "is under the consistency paper's gate of 0.1" in repr(
        rr.dissect(gpt2, "Paris is the capital of", subject="Paris", target="Peru", samples=1)
    )


def test_planted_failures_are_told_apart(gpt2):
    pairs = [
        "Paris",
        "France",
        "Tokyo",
        "Japan",
        "Cairo",
        "Egypt",
        "Moscow",
        "Russia",
        "Madrid",
        "Spain",
        "Athens",
        "Greece",
        "Warsaw",
        "Poland",
        "Dublin",
        "Ireland",
    ]
    rows = [
        {"subject": city, "object": land, "relation": "in"}
        for city, land in zip(pairs[::2], pairs[1::2], strict=True)
    ]
    facts = rr.load_facts(rows, templates=["[X] is the capital of", "[X] is a city in"])

    def towards(layer, text, other):
        own, wanted = (
            gpt2.activations(f"<|endoftext|>{each}", "resid", layer=layer)[-1] for each in (text, other)
        )
        return rr.Steer(layer, wanted - own, token=text)

    edited = gpt2.with_edits(
        towards(2, "Athens", "Table"),
        towards(6, "Madrid is the capital of", "Madrid was founded in the year"),
        rr.Steer(
            11, 20 * gpt2.lens.W_U[:, gpt2.tokenizer.encode(" Peru").ids[-1]], token="Cairo is the capital of"
        ),
    )
    found = rr.diagnose(edited, facts, subjects=["Athens", "Madrid", "Cairo"]).facts
    assert dict(zip(found["subject"], found["cause"], strict=True)) == {
        "Athens": "subject lacks the attribute",
        "Madrid": "prompt fails to pose the relation",
        "Cairo": "extracted, then outvoted",
    }
    assert list(rr.diagnose(edited, facts[5:6]).facts["cause"]) == ["unclear"]
