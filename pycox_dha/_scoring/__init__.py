"""Scores of any model on held-out rows. `pycox_dha.evaluation` has the public names."""
