"""The public surface explains itself, and is enough for an analysis of one's own."""

import dataclasses
import inspect
import re

import numpy as np
import pytest
import torch

import relrecall as rr

PUBLIC = [getattr(rr, name) for name in rr.__all__] + [getattr(rr.blocks, name) for name in rr.blocks.__all__]


def test_a_users_result_keeps_all_it_holds_even_under_one_of_our_names(results, tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Trace(rr.Result):
        note: str
        by_head: dict
        counts: np.ndarray
        inner: rr.Trace

    mine = Trace(note="<b>", by_head={(1, 2): torch.ones(2)}, counts=np.arange(3), inner=results["Trace"])
    loaded = rr.load(mine.report(tmp_path).parent)
    assert type(loaded) is Trace and type(loaded.inner) is rr.Trace and repr(loaded.inner) == repr(mine.inner)
    assert loaded.by_head[1, 2].tolist() == [1, 1] and loaded.counts.tolist() == [0, 1, 2]
    assert "&lt;b&gt;" in loaded._repr_html_()
    with pytest.raises(rr.RelrecallError, match="A set cannot be saved"):
        dataclasses.replace(mine, by_head={"a": {1}}).save(tmp_path)
    assert rr.load(tmp_path).note == "<b>"


def is_explained(name, text):
    return re.search(rf"^\s*\*?{name}: \S", text or "", re.MULTILINE) is not None


def unexplained_arguments(function):
    arguments = [name for name in inspect.signature(function).parameters if name != "self"]
    return [
        f"{function.__name__}({name})"
        for name in arguments
        if not is_explained(name, inspect.getdoc(function))
    ]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_help_explains_every_argument_and_field(public):
    assert public.__doc__
    if not inspect.isclass(public):
        assert not unexplained_arguments(public)
        return
    ours = [cls for cls in public.__mro__ if cls.__module__.startswith("relrecall")]
    text = "\n".join(cls.__doc__ or "" for cls in ours)
    fields = [field.name for field in dataclasses.fields(public)] if dataclasses.is_dataclass(public) else []
    missing = [name for name in fields if not name.startswith("_") and not is_explained(name, text)]
    for name in {name for cls in ours for name in vars(cls) if not name.startswith("_")}:
        member = getattr(public, name)
        if name.endswith("_request"):  # scikit-learn adds these to every estimator
            continue
        if isinstance(member, property) or inspect.isfunction(member):
            missing += [] if inspect.getdoc(member) else [name]
            missing += unexplained_arguments(member) if inspect.isfunction(member) else []
    assert not missing
