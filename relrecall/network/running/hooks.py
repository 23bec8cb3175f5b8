"""Attaching to TransformerLens's hook points for one pass, and noticing anyone else's hooks."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from relrecall.errors import RelrecallError
from relrecall.network.running.kernels import replace_forwards
from relrecall.runs.threads import Undo

_TRUSTED_OWNERS = ("transformers.", "transformer_lens.model_bridge.", "accelerate.", "relrecall.", "torch.")
# Hook points that fire only while a setting is on.
_SETTINGS = {
    "hook_result": "use_attn_result",
    "hook_q_input": "use_split_qkv_input",
    "hook_k_input": "use_split_qkv_input",
    "hook_v_input": "use_split_qkv_input",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
}


class HookWatch:
    """Finds hooks on some modules quickly enough to be asked before every pass."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables: list[tuple[nn.Module | None, Any]] = [
            (None, every_module._global_forward_hooks),
            (None, every_module._global_forward_pre_hooks),
        ]
        for module in modules:
            self._tables += [(module, module._forward_hooks), (module, module._forward_pre_hooks)]

    def has_foreign_hooks(self) -> bool:
        for module, table in self._tables:
            if table:
                given = {handle.hook.id: _user_hook(handle) for handle in getattr(module, "fwd_hooks", ())}
                if not all(_is_trusted(given.get(number, hook)) for number, hook in list(table.items())):
                    return True
        return False

    def require_none(self) -> None:
        if self.has_foreign_hooks():
            raise RelrecallError(
                "The model has hooks of its own, which packed batches and cached results would not respect. Remove "
                "them (reset_hooks(including_permanent=True), or remove() on a torch hook's handle), and give them "
                "as edits: model.with_edits(rr.Hook(name, fn))."
            )


class Argument(NamedTuple):
    """A state that has no hook point, and is caught on its way into a module: by keyword, or at `position`."""

    module: nn.Module
    keyword: str
    position: int | None = None

    def forward_through(self, call: Callable[[Tensor], Tensor | None]) -> Callable[..., Any]:
        """Return the module's `forward`, with this argument passed through `call` first."""
        forward = self.module.forward

        def intercept(*args: Any, **kwargs: Any) -> Any:
            given: dict[Any, Any] = dict(enumerate(args)) | kwargs
            key = self.keyword if self.keyword in kwargs else self.position
            if given.get(key) is not None and (changed := call(given[key])) is not None:
                given[key] = changed
            return forward(*[given.pop(position) for position in range(len(args))], **given)

        return intercept


def attach(point: Any, call: Callable[[Tensor], Tensor | None], undo: Undo) -> None:
    if isinstance(point, Argument):
        replace_forwards({point.module: point.forward_through(call)}, undo)
        return
    undo.later(_keep_only, point, set(point._forward_hooks), list(point.fwd_hooks))
    point.add_hook(lambda state, hook: call(state))


def switch_on(bridge: Any, name: str, undo: Undo) -> None:
    """Make the hook point `name` fire, if a setting keeps it silent."""
    setting = _SETTINGS.get(name.rpartition(".")[2])
    if setting is None or getattr(bridge.cfg, setting, False):
        return
    switch = getattr(bridge, f"set_{setting}")
    try:
        undo.later(_switch_off, bridge, setting)
        switch(True)
    except (ValueError, NotImplementedError, AssertionError) as error:
        raise RelrecallError(
            f"TransformerLens cannot give {name} here: {error} Choose another hook point."
        ) from error


def _switch_off(bridge: Any, setting: str) -> None:
    if getattr(bridge.cfg, setting, False):
        getattr(bridge, f"set_{setting}")(False)


def _keep_only(point: Any, numbers: set[int], handles: list[Any]) -> None:
    """Remove the hooks that were not there before. An interrupt can come before a new one has a handle."""
    for number in set(point._forward_hooks) - numbers:
        del point._forward_hooks[number]
    point.fwd_hooks[:] = handles


def _user_hook(handle: Any) -> Any:
    if (hook := getattr(handle, "user_hook", None)) is not None:
        return hook
    wrapper = handle.hook.hooks_dict_ref().get(handle.hook.id)  # version 3.9 keeps it in the closure alone
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True)) if wrapper else {}
    return cells["hook"].cell_contents if "hook" in cells else None


def _is_trusted(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_TRUSTED_OWNERS)
