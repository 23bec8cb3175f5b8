from tiny import assert_near

import relrecall as rr


def test_the_lens_reads_the_last_layer_at_a_token_that_is_not_unembedded(model):
    asked = dict(prompt="Lisbon is in", subject="Lisbon", target="Peru", cache=False)
    fast, plain = (rr.logit_lens(model, **asked, fast=fast).cells for fast in (True, False))
    is_read = (plain["position"] == "last subject token") & (plain["layer"] == model.n_layers - 1)
    assert_near(fast["probability"][is_read].tolist(), plain["probability"][is_read].tolist())
