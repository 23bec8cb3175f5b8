"""Files of format 1 open whole, and mean what they meant."""

import json
import zipfile

from conftest import ROOT

import relrecall as rr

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
