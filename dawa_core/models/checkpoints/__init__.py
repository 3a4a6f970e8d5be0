"""Users' own checkpoints: from a file of weights, with no model code, to a network."""
