"""A bare Hugging Face model of any architecture, with hooks on its own modules. It uses nothing of relrecall."""

import functools
from contextlib import ExitStack

import torch
from tiny import hf_blocks, hf_part, make_hf

ATTENTIONS = ("self_attn", "attn", "attention", "self_attention")


def first(output):
    return output[0] if isinstance(output, tuple) else output


def after(module, change):
    """`change` gets the module's output as [batch, token, width], which OPT's MLP is not, and may return another."""

    def hook(_, args, output):
        state = first(output)
        changed = change(state if state.ndim > 2 else state[None])
        if changed is not None:
            changed = changed.reshape(state.shape)
            return (changed, *output[1:]) if isinstance(output, tuple) else changed

    return module.register_forward_hook(hook)


def before(module, change, keyword="hidden_states", position=0):
    def hook(_, args, kwargs):
        args = list(args)
        holder, key = (kwargs, keyword) if keyword in kwargs else (args, position)
        if (changed := change(holder[key])) is not None:
            holder[key] = changed
        return tuple(args), kwargs

    return module.register_forward_pre_hook(hook, with_kwargs=True)


class Bare:
    def __init__(self, architecture, **changes):
        self.hf = make_hf(architecture, **changes).requires_grad_(False)
        self.blocks = hf_blocks(self.hf)
        self.layers = range(len(self.blocks))
        self.attention_layers = [
            layer for layer in self.layers if any(hasattr(self.blocks[layer], name) for name in ATTENTIONS)
        ]

    def logits(self, ids, *hooks):
        """The last token's, under some hooks, which are then removed."""
        with ExitStack() as stack:
            for hook in hooks:
                stack.enter_context(hook)
            return self.hf(torch.tensor([ids]), use_cache=False).logits[0, -1]

    def attention(self, layer):
        return hf_part(self.blocks[layer], *ATTENTIONS)

    def projection(self, layer):
        return hf_part(self.attention(layer), "o_proj", "c_proj", "out_proj", "dense")

    def down(self, layer):
        return hf_part(self.blocks[layer], *self._DOWNS)

    _DOWNS = (
        *(f"mlp.{name}" for name in ("down_proj", "c_proj", "dense_4h_to_h", "fc_out", "fc2")),
        *("feed_forward.w2", "ffn.down_proj", "fc2"),
    )

    def hook(self, site, layer, change):
        """Hook a block's output, what its mixer or its MLP adds (but for Granite's factor), or all its heads."""
        block = self.blocks[layer]
        if site == "head":
            return before(self.projection(layer), change)
        if site == "resid":
            return after(block, change)
        if hasattr(block, "post_feedforward_layernorm"):
            return after(
                block.post_attention_layernorm if site == "attn" else block.post_feedforward_layernorm, change
            )
        if site == "mlp":
            return after(hf_part(block, *self._DOWNS, "mlp", "feed_forward"), change)
        has_heads = layer in self.attention_layers
        return after(self.projection(layer) if has_heads else hf_part(block, "linear_attn", "conv"), change)

    def states(self, ids, site, layers):
        """By layer: [token, width]."""
        seen = []  # copies, as Falcon goes on to add to its MLP's output in place
        self.logits(
            ids, *(self.hook(site, layer, lambda state: seen.append(state[0].clone())) for layer in layers)
        )
        return dict(zip(layers, seen, strict=True))

    def hiding(self, layer, keys):
        """Hide some keys from the last token, in one layer's mask."""

        def hide(mask):
            mask = mask.clone()
            mask[..., -1, keys] = True if mask.dtype == torch.bool else -torch.inf
            return mask

        return before(self.attention(layer), hide, "attention_mask")

    def graph(self, ids):
        """The logits, and the states that they follow from directly, with every norm's scale held still.

        The logits are linear in each of those states, so a state times its gradient is its direct effect.
        """
        states, hooks = {}, []

        def leaf(key, state):
            states[key] = state.detach().requires_grad_()
            return states[key].clone()

        def keep_pattern(layer, module, args, output):
            states["pattern", layer] = output[1]

        hooks += [norm.register_forward_hook(_held_still) for norm in self.hf.modules() if _is_norm(norm)]
        hooks.append(before(self.blocks[0], functools.partial(leaf, ("embedding", 0))))
        for layer, block in enumerate(self.blocks):
            hooks.append(self.hook("mlp", layer, functools.partial(leaf, ("mlp", layer))))
            if hasattr(block, "post_per_layer_input_norm"):
                hooks.append(
                    after(block.post_per_layer_input_norm, functools.partial(leaf, ("per layer", layer)))
                )
            if layer not in self.attention_layers:
                hooks.append(self.hook("attn", layer, functools.partial(leaf, ("mixer", layer))))
                continue
            hooks += [
                before(self.attention(layer), functools.partial(leaf, ("input", layer))),
                self.attention(layer).register_forward_hook(functools.partial(keep_pattern, layer)),
                self.hook("head", layer, functools.partial(states.__setitem__, ("z", layer))),
            ]
        return self.logits(ids, *hooks), states


def _is_norm(module):
    return type(module).__name__.endswith(("LayerNorm", "RMSNorm"))


def _held_still(norm, args, output):
    x, bias = args[0], getattr(norm, "bias", None)
    x = x - x.mean(-1, keepdim=True) if "LayerNorm" in type(norm).__name__ else x
    epsilon = getattr(norm, "eps", None) or norm.variance_epsilon
    scale, bias = (x.square().mean(-1, keepdim=True) + epsilon).sqrt(), 0 if bias is None else bias
    return (output - bias) * scale / scale.detach() + bias
