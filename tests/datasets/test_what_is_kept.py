"""Results store their data, and are sent on. So a set holds no path, and a slice no text of other rows."""

import hashlib

import pytest

import relrecall as rr

FACTS = """subject,object,relation,template,context,rival,paraphrases
Graz,Austria,country,[X] lies in,Graz is small.,Peru,Graz is a town of
Lund,Sweden,country,[X] lies in,SECRET passage,Chile,
SECRET name,SECRET object,SECRET relation,[X] SECRET is,,,
SECRET name,SECRET object,SECRET relation,[X] SECRET is,,,
Bad,Row,country,SECRET without a slot,,,
"""
EXAMPLES = """text,subject,object,relation
Graz lies in Austria.,Graz,Austria,country
SECRET met Bo.,SECRET,Bo,SECRET relation
SECRET text,Lund,Sweden,country
"""


def load(loader, text, folder, source):
    (folder / "rows.csv").write_text(text)
    with pytest.warns(UserWarning, match="Skipped 1 bad row"):
        return loader(source, skip_bad_rows=True, relations=["country", "SECRET relation"])


@pytest.mark.parametrize(("loader", "text"), [(rr.load_facts, FACTS), (rr.load_examples, EXAMPLES)])
def test_no_path_is_kept_and_a_slice_holds_nothing_of_other_rows(tmp_path, loader, text):
    for source in (tmp_path, [tmp_path / "rows.csv"], tmp_path / "rows.csv"):
        whole = load(loader, text, tmp_path, source)
        assert str(tmp_path.parent) not in repr(vars(whole))
        assert "SECRET" in whole.skipped[0]
        assert "SECRET" not in repr(vars(whole[:1]))
    assert (whole[:1] + whole[1:]).warnings == ("Skipped 1 bad row.",)
    assert whole.settings["data"] == "rows.csv"
    assert whole.settings["data_hash"] == hashlib.sha256(text.encode()).hexdigest()[:12]


def test_only_the_parts_that_were_used_are_kept(tmp_path):
    facts = load(rr.load_facts, FACTS, tmp_path, tmp_path)[:1]
    assert facts.keeping("rival").items == (rr.Fact("Graz", "Austria", "country", rival="Peru"),)
    assert facts.keeping().objects == {"country": ("Austria",)}
    assert facts.keeping("candidates").objects == {"country": ("Austria", "Sweden")}


def test_facts_keep_their_templates_outside_their_set():
    facts = rr.load_facts("sample")
    assert rr.load_facts(facts[0]).templates == facts[:1].templates
    assert rr.load_facts(list(facts)).prompts() == facts.prompts()
    assert (facts[:1] + [facts[-1]]).prompts()[1] == facts.prompts()[-1]  # noqa: RUF005
    reworded = rr.load_facts(facts[:2], templates="[X] goes with")
    assert rr.load_facts(reworded[0]).prompts() == [f"{facts[0].subject} goes with"]
    with pytest.raises(rr.RelrecallError, match="different templates"):
        rr.load_facts([facts[0], reworded[1]])
