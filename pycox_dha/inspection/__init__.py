"""Why a model predicts what it does, in the user's own columns, units and levels.

Each function takes a fitted model of this package or of its hosts, also inside a pipeline or a
search. `pycox_dha.plotting` can draw each result.
"""

from pycox_dha.inspection._contributions import contributions
from pycox_dha.inspection._effects import contrast, partial_effect
from pycox_dha.inspection._importance import importance

__all__ = ["contrast", "contributions", "importance", "partial_effect"]
