"""Templates and subjects are kept apart between what a probe is fitted on and what it is tested on."""

import warnings

import pytest

import relrecall as rr
from relrecall.cli.running import parse
from relrecall.probing.evaluation.episodes import EpisodeSampler

# Only a template's last word says anything, and no two relations share one.
WORDS = {"a": ["in", "of", "the"], "b": ["was", "is", "by"], "c": ["and", "at", "on"]}
SIZES = dict(n_way=3, k_shot=4, n_query=6, episodes=10)


def extracted(model, words=WORDS, subjects=12):
    rows = [
        {"subject": f"S{n}", "object": "O", "relation": relation}
        for relation in words
        for n in range(subjects)
    ]
    templates = {relation: [f"[X] {word}" for word in own] for relation, own in words.items()}
    return rr.extract(model, rr.load_facts(rows, templates=templates), layout="plain")


def shared(recall, result):
    """Which of the two some episode's queries share with its support set."""
    frame, asked = recall.to_frame(), result.queries.groupby("episode")["example"]
    return {
        name
        for name in ("template", "subject")
        for support, (_, queries) in zip(result.episodes["support"], asked, strict=True)
        if set(frame[name][support]) & set(frame[name][queries])
    }


@pytest.fixture(scope="module")
def of_facts(model):
    return extracted(model)


@pytest.mark.parametrize(
    ("split_by", "names"),
    [("template", ["template"]), ("subject", ["subject"]), ("both", ["template", "subject"])],
)
def test_a_split_keeps_support_and_queries_apart_and_uses_all_of_them(of_facts, split_by, names):
    for name in names:
        groups, asked = of_facts.to_frame()[name].to_numpy(), set()
        for episode in EpisodeSampler(of_facts, 3, 4, 6, 30, 0, split_by=split_by):
            assert not set(groups[episode.support.ravel()]) & set(groups[episode.query.ravel()])
            asked |= set(groups[episode.query.ravel()])
        assert asked == set(groups)
    with pytest.raises(rr.RelrecallError, match="do not split"):
        rr.few_shot(of_facts, n_way=2, n_query=34, k_shot=2, split_by=split_by)


@pytest.mark.parametrize("analysis", [rr.few_shot, rr.score_relations, rr.lexical_cues])
def test_by_default_both_are_kept_apart(of_facts, analysis):
    result = analysis(of_facts, **SIZES)
    assert not shared(of_facts, result) and not result.warnings
    assert "unseen templates and subjects" in repr(result)


def test_a_probe_that_wins_on_wording_fails_by_default(model):
    of_facts, sizes = extracted(model, subjects=24), SIZES | {"k_shot": 10, "episodes": 30}
    honest = rr.few_shot(of_facts, **sizes)
    assert rr.few_shot(of_facts, split_by=None, **sizes).accuracy > honest.accuracy + 0.3
    assert rr.few_shot_grid(of_facts, **sizes).cells["accuracy"].item() == pytest.approx(honest.accuracy)
    assert shared(of_facts, rr.few_shot(of_facts, protocol="paper", **SIZES)) == {"template", "subject"}


@pytest.mark.parametrize(
    ("facts", "sharing", "split_by"),
    [(dict(words=WORDS | {"c": ["on"]}), "template", "subject"), (dict(subjects=4), "subject", "template")],
)
def test_what_cannot_be_kept_apart_is_said_and_the_rest_is(model, facts, sharing, split_by):
    recall = extracted(model, **facts)
    with pytest.warns(UserWarning, match=f"share {sharing}s"):
        result = rr.few_shot(recall, **SIZES)
    assert shared(recall, result) == {sharing} and result.settings["split_by"] == split_by
    assert f"share {sharing}s" in result._repr_html_()
    with warnings.catch_warnings(action="error"):
        assert rr.few_shot(recall, split_by=split_by, **SIZES).accuracy == result.accuracy


def test_halves_share_no_subject_and_no_template_unless_they_say_so(model, of_facts, recall):
    fitting, unseen = (half.to_frame() for half in of_facts.halves())
    assert set(fitting["relation"]) == set(unseen["relation"]) == set(WORDS)
    assert not any(set(fitting[name]) & set(unseen[name]) for name in ("template", "subject"))
    with pytest.warns(UserWarning, match="too few templates.*6 of the 18"):
        fitting, unseen = extracted(model, WORDS | {"c": ["on"]}).halves()
    assert not set(fitting.to_frame()["subject"]) & set(unseen.to_frame()["subject"])
    assert unseen.warnings
    assert sum(map(len, recall.halves())) == len(recall)


def test_a_command_tests_its_probe_on_the_other_half(folder):
    probe, unseen = parse(
        ["faithfulness", "--model", folder, "--facts", "--per-relation", "4"]
    ).probe_and_unseen()
    wordings = unseen.to_frame().groupby(["relation", "subject"]).size()
    assert list(wordings) == [2] * 6 and probe.settings["examples"] == len(unseen)
