"""Files of format 1 open whole, and mean what they meant."""

import json
import zipfile

from conftest import ROOT

import relrecall as rr
from relrecall.results.archive import read_archive

FORMAT_1 = ROOT / "tests/formats/1"


def with_settings(kind, path, **settings):
    """A fixture as the release would have written it, with further settings in their stored form."""
    with zipfile.ZipFile(FORMAT_1 / f"{kind}.zip") as old, zipfile.ZipFile(path, "w") as new:
        document = json.loads(old.read("result.json"))
        document["result"]["fields"]["settings"]["dict"] |= settings
        for name in old.namelist():
            new.writestr(name, json.dumps(document) if name == "result.json" else old.read(name))
    return rr.load(path)


def test_a_steer_opens_without_its_token_ids(tmp_path):
    steer = {"edit": "Steer", "layer": 1, "scale": 2.0, "token": "Bo", "vector": [1.0, 2.0]}
    old = with_settings("Knockout", tmp_path / "old.zip", edits=[{"dict": steer | {"token_ids": [[5]]}}])
    assert old.settings["edits"] == [steer] and old.edits[0].token == "Bo"


def test_a_bos_that_is_not_named_was_the_tokenizers_own(tmp_path):
    assert rr.load(FORMAT_1 / "Knockout.zip").settings["bos_token"] == "bos_token"
    assert with_settings("Knockout", tmp_path / "a.zip", bos_token="<s>").settings["bos_token"] == "<s>"
    assert "bos_token" not in with_settings("Knockout", tmp_path / "b.zip", bos=False).settings


def test_edits_keep_their_places(tmp_path):
    mean = {"edit": "Ablate", "heads": [], "mlps": [0], "means": [[1.0]]}
    word = {"edit": "Ablate", "heads": [], "mlps": [1], "means": None, "token": "subject"}
    span = word | {"token": {"dict": {"span": "subject"}}}
    old = with_settings(
        "Knockout", tmp_path / "old.zip", edits=[{"dict": each} for each in (mean, word, span)]
    )
    assert [edit.get("token") for edit in old.settings["edits"]] == [None, 0, " subject", {"span": "subject"}]


def test_models_that_were_lined_up_keep_their_results_and_differences():
    old = rr.load(FORMAT_1 / "KnowledgeComparison.zip")
    first, second = (
        result.prompts.query("paraphrase == 0")["probability"] for result in old.results.values()
    )
    row = old.differences.set_index("measure").loc["probability"]
    assert (row["baseline"], row["value"], old.count) == (first.mean(), second.mean(), 6)
    assert len(old.figures()) == 3 and set(old.intervals["model"]) == set(old.results)


def test_a_chats_braces_are_no_slots(tmp_path):
    old = with_settings("Knockout", tmp_path / "old.zip", chat="Say {subject}.")
    assert old.settings["chat"] == "Say {{subject}}."


def test_knowledge_gains_the_flag_for_answers_in_the_prompt():
    assert list(rr.load(FORMAT_1 / "Knowledge.zip").prompts["in_context"].unique()) == [False]


def test_traces_say_what_was_restored_and_that_their_noise_was_shared():
    trace, of_heads, known, study = (
        rr.load(FORMAT_1 / f"{kind}.zip") for kind in ("Trace", "HeadTrace", "KnownFacts", "Consistency")
    )
    assert trace.rows == list(range(len(trace.tokens))) and of_heads.rows == [len(of_heads.tokens) - 1]
    assert (of_heads.measure, known.threshold) == ("logit_diff", -1) and "paraphrase_correct" in study.pairs
    assert known.settings["shared_noise"] and rr.compare([known, known]).warnings


def test_probes_keep_the_papers_wording_and_episodes_their_controls():
    probe, few = (rr.load(FORMAT_1 / f"{kind}.zip") for kind in ("Probe", "FewShot"))
    assert (probe.feature, probe.layout, probe.bos) == ("att_h", "fill-in-the-blanks", None)
    assert list(few.controls["control"]) == ["shuffled labels", "TF-IDF probe"]
    assert isinstance(few.examples[0], rr.Example)


def test_a_lens_map_numbers_its_targets():
    cells = rr.load(FORMAT_1 / "LensMap.zip").cells
    assert list(cells.drop_duplicates("target")["sought"]) == ["target 1", "target 2"]


def test_a_class_is_imported_before_the_records_that_it_registers():
    imported = []
    read_archive(FORMAT_1 / "KnowledgeComparison.zip", lambda name: imported.append(getattr(rr, name, None)))
    assert imported[0] is rr.KnowledgeComparison


def test_a_knockout_keeps_its_mean_of_ratios():
    old = rr.load(FORMAT_1 / "Knockout.zip")
    assert old.average == "ratios" and old.facts["on_top"].isna().all() and "Greedy" not in repr(old)
