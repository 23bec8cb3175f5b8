"""What was warned of while a result was made travels with it."""

import dataclasses
import json
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import relrecall as rr
from relrecall.cli.running import main
from relrecall.errors import keeps_warnings, warn
from relrecall.runs.jobs import run_jobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finding(rr.Result):
    parts: list = dataclasses.field(default_factory=list)


@keeps_warnings
def find(*messages, source=None, meanwhile=lambda: None):
    for message in messages:
        warn(message, aside="See /home/ann.")
    meanwhile()
    return Finding()


def test_a_warning_is_saved_and_stands_on_the_page_as_text(model, tmp_path):
    idle = model.with_edits(rr.Ablate(mlps=[0], token="<b>"))
    with pytest.warns(UserWarning) as given:
        result = rr.logit_lens(idle, "Ann lives in")
    assert result.warnings == tuple(dict.fromkeys(str(each.message) for each in given))
    page = result.report(tmp_path).read_text()
    assert rr.load(tmp_path).warnings == result.warnings
    assert "changes nothing" in page and "changes nothing" in result._repr_html_() and "'<b>'" not in page
    assert rr.logit_lens(model, "Ann lives in").warnings == ()


def test_filters_hide_nothing_from_a_result_and_an_aside_is_only_shown():
    with warnings.catch_warnings(record=True, action="default") as shown:
        found = [find("a", "a") for _ in range(2)]
    assert [str(each.message) for each in shown] == ["a See /home/ann."]
    assert [each.warnings for each in found] == [("a",), ("a",)]


def test_a_result_has_the_warnings_of_what_it_used_and_holds():
    inner = []
    outer = find("b", source={"first": find("a")}, meanwhile=lambda: inner.append(find("c")))
    assert outer.warnings == ("a", "b", "c") and inner[0].warnings == ("c",)
    assert Finding(parts=inner, warnings=["mine"]).warnings == ("c", "mine")


def test_a_failed_analysis_leaves_nothing_behind():
    with pytest.raises(ZeroDivisionError):
        find("a", meanwhile=lambda: 1 / 0)
    assert Finding().warnings == ()


def test_threads_keep_their_own_warnings():
    both = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda message: find(message, meanwhile=both.wait), "ab")
    assert [each.warnings for each in found] == [("a",), ("b",)]


def test_a_workers_warnings_reach_the_result():
    class Cluster(ThreadPoolExecutor):
        def submit(self, *arguments, pure, priority):
            return super().submit(*arguments)

        def cancel(self, futures):
            pass

    with Cluster(1) as client:
        assert find(meanwhile=lambda: list(run_jobs(warn, "ab", "", client))).warnings == ("a", "b")


def test_a_command_on_the_sample_says_so(folder, tmp_path, capsys):
    command = ["knowledge", "--model", str(folder), "--per-relation", "1", "--json", "--out", str(tmp_path)]
    with warnings.catch_warnings(action="default"):
        assert main(command) == 0
    printed = capsys.readouterr()
    (said,) = (each for each in json.loads(printed.out)["warnings"] if "model-written" in each)
    assert said in printed.err and said in rr.load(tmp_path).warnings
