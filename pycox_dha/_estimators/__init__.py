"""The scikit-learn estimators. Each imports its model's host library only when it is fitted."""

from pycox_dha._estimators._cox import HarmonicCoxSurvivalAnalysis
from pycox_dha._estimators._dha import DHASurvivalAnalysis

__all__ = ["DHASurvivalAnalysis", "HarmonicCoxSurvivalAnalysis"]
