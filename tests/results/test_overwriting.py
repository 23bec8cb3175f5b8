"""No output costs the user a file."""

import dataclasses

import pandas as pd
import pytest

import relrecall as rr
from relrecall.cli import main
from relrecall.results.reports import write_report

pytestmark = pytest.mark.usefixtures("without_pictures")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tally(rr.Result):
    facts: pd.DataFrame


@dataclasses.dataclass(frozen=True, kw_only=True)
class Other(rr.Result):
    rows: pd.DataFrame


FIRST, SECOND = (Tally(facts=pd.DataFrame({"subject": ["Oslo"], "count": [count]})) for count in (1, 2))
OTHER = Other(rows=FIRST.facts)
MINE = b"subject,object\nOslo,Norway\n"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_refused(write, folder, message):
    before = contents(folder)
    with pytest.raises(rr.RelrecallError, match=f"{message}.*overwrite=True"):
        write()
    assert contents(folder) == before
    write(overwrite=True)
    assert contents(folder) != before


@pytest.mark.parametrize("name", ["facts.csv", "report.html", "result.zip"])
@pytest.mark.parametrize("was_reported", [False, True])
def test_a_report_replaces_no_file_that_the_user_wrote_or_changed(tmp_path, name, was_reported):
    if was_reported:
        FIRST.report(tmp_path)
    with open(tmp_path / name, "ab") as file:
        file.write(MINE)
    assert_refused(lambda **options: SECOND.report(tmp_path, **options), tmp_path, name)


def test_a_report_replaces_its_own_kind_and_no_other(tmp_path):
    (tmp_path / "notes.csv").write_bytes(MINE)
    FIRST.save(tmp_path)  # what a report would write anyway is not lost
    FIRST.report(tmp_path)
    SECOND.report(tmp_path)
    assert rr.load(tmp_path).facts.equals(SECOND.facts)
    assert_refused(lambda **options: OTHER.report(tmp_path, **options), tmp_path, "another kind")
    assert contents(tmp_path).keys() == {"notes.csv", "report.html", "result.zip", "rows.csv"}


def test_a_shorter_report_deletes_no_saved_result(tmp_path):
    write_report(tmp_path, {"Tally": FIRST, "More": OTHER})
    SECOND.report(tmp_path)
    assert contents(tmp_path).keys() == {"facts.csv", "report.html", "result.zip", "more_result.zip"}
    write_report(tmp_path, {"Tally": FIRST, "More": Other(rows=SECOND.facts)})


@pytest.mark.parametrize("name", ["facts.csv", "paper.tex", "data.zip", "model.safetensors"])
def test_saving_and_exporting_replace_only_their_own(tmp_path, name):
    (tmp_path / name).write_bytes(MINE)
    assert_refused(lambda **options: FIRST.save(tmp_path / name, **options), tmp_path, name)
    before = contents(tmp_path)
    SECOND.save(tmp_path / name)
    assert contents(tmp_path) != before


def test_a_latex_table_with_a_caption_and_rare_letters_is_known_again(tmp_path):
    with pytest.warns(UserWarning, match="font"):
        Tally(facts=pd.DataFrame({"東": ["a\nb"]})).export(tmp_path / "table.tex", title="A")
    assert "Oslo" in FIRST.export(tmp_path / "table.tex").read_text()


def test_saving_replaces_no_other_kind_and_never_an_input(tmp_path):
    FIRST.save(tmp_path / "a.zip")
    assert_refused(lambda **options: OTHER.save(tmp_path / "a.zip", **options), tmp_path, "another kind")
    (tmp_path / "facts.csv").write_text("subject,object,prompt\nOslo,Norway,Oslo is in\n")
    rr.load_facts(tmp_path / "facts.csv")
    with pytest.raises(rr.RelrecallError, match="the input"):
        FIRST.report(tmp_path, overwrite=True)


def test_a_command_refuses_before_it_runs(folder, tmp_path, passes, capsys):
    def run(command, *flags):
        return main([command, "--model", folder, "--prompt", "Oslo is", "--out", str(tmp_path), *flags])

    (tmp_path / "facts.csv").write_bytes(MINE)
    assert run("lens") == 2 and not passes and contents(tmp_path) == {"facts.csv": MINE}
    assert run("lens", "--overwrite") == run("lens") == 0
    passes.clear()
    assert run("direct-effects") == 2 and not passes and "relrecall lens" in capsys.readouterr().err
    assert rr.load(tmp_path, rr.LogitLens)
    with pytest.raises(rr.RelrecallError, match="holds a LogitLens"):
        rr.load(tmp_path, rr.Probe)
