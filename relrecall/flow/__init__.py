"""How a fact travels through a model: knockout, the logit lens and direct effects."""
