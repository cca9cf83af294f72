"""The shell command: `fit`, `predict`, `report`, and the comparison of models."""
