"""The shell command: `fit`, `predict`, `report`, the comparison of models, and the demo."""
