"""Names for the states inside a forward pass."""

SITES = {
    "resid_pre": "hook_resid_pre",
    "resid_mid": "hook_resid_mid",
    "resid": "hook_resid_post",
    "attn": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "scores": "attn.hook_attn_scores",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "heads_sum": "attn.hook_out",  # before any norm that follows the attention
    "gate": "mlp.hook_pre",
    "up": "mlp.hook_pre_linear",
    "activation": "mlp.hook_post",
    "down": "mlp.out.hook_out",  # before any norm or factor that follows the MLP
    "ln1_post": "ln1_post.hook_scale",
    "ln2": "ln2.hook_scale",
}
INNER_SITES = {  # which only some models have, and only analyses name
    "z_gate": "attn.hook_q_gate",  # after its sigmoid: the factor on each head's weighted values
    "mask": "attn's attention_mask",  # what the model adds to its attention scores
    "layer_input": "per_layer_input",  # an embedding of the token that each block is given
    "layer_embedding": "post_per_layer_input_norm.hook_out",  # what the block adds for that
}
ATTENTION_SITES = ("scores", "mask", "pattern")  # their states are [batch, head, query, key]
LENS_SPELLINGS = {"resid_post": "resid", "attn_out": "attn", "mlp_out": "mlp", "attn_scores": "scores"}

Place = tuple[str, int] | str  # a site with a layer, or a TransformerLens hook point's full name


def every_layer(site: str, n_layers: int) -> list[Place]:
    return [(site, layer) for layer in range(n_layers)]


def has_heads(site: str) -> bool:
    """Whether the site's state has an axis of heads, so that only a layer with attention has it."""
    return site in ("q", "k", "v", "z", *ATTENTION_SITES)


def hook_name(place: Place) -> str:
    if isinstance(place, str):
        return place
    site, layer = place
    return f"blocks.{layer}.{(SITES | INNER_SITES)[site]}"
