"""What `save` writes follows from the ending of its path."""

import pandas as pd
import pytest
from conftest import ROOT

import relrecall as rr


@pytest.fixture(scope="module")
def result():
    return rr.load(ROOT / "tests/formats/1/Trace.zip")


@pytest.mark.parametrize("name", ["table.csv", "table.CSV"])
def test_csv_gets_the_main_table(result, tmp_path, name):
    written, main = pd.read_csv(result.save(tmp_path / name)), result.to_frame()
    assert list(written.columns) == list(main.columns)
    numbers = main.select_dtypes("float")
    pd.testing.assert_frame_equal(written[numbers.columns], numbers, check_dtype=False)


@pytest.mark.parametrize("ending", [".tsv", ".xlsx", ".parquet", ".html", ".md", ".txt", ".json"])
def test_other_tables_and_pages_are_refused(result, tmp_path, ending):
    with pytest.raises(rr.RelrecallError, match=r"\.csv for a table"):
        result.save(tmp_path / f"table{ending}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["trace", "trace.pt", "gpt2-1.5b"])
def test_any_other_name_gets_the_archive(result, tmp_path, name):
    assert rr.load(result.save(tmp_path / name)).to_frame().equals(result.to_frame())
