"""A fact's prompt may be a chat's messages."""

import json
from dataclasses import replace

import pandas as pd
import pytest
from conftest import ROOT

import relrecall as rr

CHAT = [{"role": "system", "content": 'Say "it" briefly.'}, {"role": "user", "content": "Where is Graz?"}]
FACT = rr.Fact("Graz", "Austria", "", CHAT)


def with_reply(reply):
    messages = [*CHAT, {"role": " Assistant", "content": reply}]
    return rr.load_facts([{"subject": "Graz", "object": "Austria", "messages": messages}])[0]


@pytest.mark.parametrize("key", ["prompt", "messages"])
def test_every_source_gives_the_same_fact(tmp_path, key):
    records = [{"subject": "Graz", "object": "Austria", key: CHAT}]
    table = pd.DataFrame(records)
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "a.jsonl").write_text(json.dumps(records[0]))
    table.to_parquet(tmp_path / "a.parquet")
    table.to_csv(tmp_path / "a.csv")
    in_memory = [records, FACT, pd.read_parquet(tmp_path / "a.parquet"), rr.load_facts(FACT).to_frame()]
    for source in [*in_memory, *tmp_path.iterdir()]:
        facts = rr.load_facts(source)
        assert set(facts) == {FACT}
        assert facts.prompts() == [CHAT]


def test_it_is_saved_whole(tmp_path):
    stored = replace(rr.load(ROOT / "tests/formats/1/Knowledge.zip"), facts=rr.load_facts(FACT))
    assert set(rr.load(stored.save(tmp_path / "chat.zip")).facts) == {FACT}


def test_the_assistants_turn_ends_before_the_answer():
    assert with_reply("It is in [Y].").messages[-1]["content"] == "It is in"
    assert with_reply("Austria.") == with_reply("") == FACT
    with pytest.raises(rr.RelrecallError, match="must end at the object"):
        with_reply("It is in Austria.")


@pytest.mark.parametrize(
    ("prompt", "cause"), [([{"role": "user"}], "a role and a content"), (CHAT[:1], "'Graz' is not in")]
)
def test_unsound_messages_are_refused(prompt, cause):
    with pytest.raises(rr.RelrecallError, match=cause):
        rr.load_facts([{"subject": "Graz", "object": "Austria", "prompt": prompt}])
