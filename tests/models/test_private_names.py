"""The private names of other libraries that the model code uses. Each is used in one file, and must still exist."""

import inspect
import re

import pytest
import torch
from conftest import ROOT
from torch.nn.modules import module as every_module
from torch.utils import _pytree
from transformers import GPT2Config
from transformers.utils import hub

PRIVATE_NAMES = {  # the file that uses each, and the names among which it must be
    "_forward_hooks": ("hooks.py", lambda: dir(torch.nn.Module())),
    "_forward_pre_hooks": ("hooks.py", lambda: dir(torch.nn.Module())),
    "_global_forward_hooks": ("hooks.py", lambda: dir(every_module)),
    "_global_forward_pre_hooks": ("hooks.py", lambda: dir(every_module)),
    "_get_current_function_mode": ("precision.py", lambda: dir(torch.overrides)),
    "_get_fp32_precision_getter": ("precision.py", lambda: dir(torch._C)),
    "_set_fp32_precision_setter": ("precision.py", lambda: dir(torch._C)),
    "_attn_implementation": ("shadow_copies.py", lambda: dir(GPT2Config)),
    "_orig_mod": ("shadow_copies.py", lambda: dir(torch.compile(torch.nn.Linear(1, 1), backend="eager"))),
    "tree_leaves": ("shadow_copies.py", lambda: dir(_pytree)),
    "_raise_exceptions_for_missing_entries": (
        "hub.py",
        lambda: inspect.signature(hub.cached_files).parameters,
    ),
}


def users_of(name):
    files = (ROOT / "relrecall/network").rglob("*.py")
    return [file.name for file in files if re.search(rf"\b{name}\b", file.read_text("utf-8"))]


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_a_private_name_exists_and_has_one_user(name):
    file, names = PRIVATE_NAMES[name]
    assert name in names(), f"{name} is gone from its library. Mend {file}."
    assert users_of(name) == [file]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_offers_its_product():
    assert hasattr(torch.ops.mkldnn, "_linear_pointwise"), (
        "_linear_pointwise is gone from torch. Mend kernels.py."
    )
    assert users_of("_linear_pointwise") == ["kernels.py"]


def test_the_bridge_keeps_what_it_wraps_under_the_known_name(model):
    names = dict(model.lens.original_model.named_modules())
    assert "model.layers.0._original_component" in names, (
        "The bridge has renamed its parts. Mend fidelity.py."
    )
    assert users_of("_original_component") == ["fidelity.py"]
