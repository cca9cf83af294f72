"""Deep Hazard Analysis and harmonic-mean reweighting for pycox, lifelines and scikit-survival."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pycox_dha import datasets, evaluation, inspection, losses, nets, plotting
    from pycox_dha._data.checks import ExtrapolationWarning
    from pycox_dha._data.landmarks import landmark_table
    from pycox_dha._data.outcome import Target
    from pycox_dha._estimators._cox import HarmonicCoxSurvivalAnalysis
    from pycox_dha._estimators._dha import DHASurvivalAnalysis
    from pycox_dha._eval_surv import EvalSurv
    from pycox_dha._fitter import HarmonicCoxFitter
    from pycox_dha._pycox.cox_ph import HarmonicCoxPH
    from pycox_dha._pycox.dha import DHA
    from pycox_dha._storage.files import load, save

__all__ = [
    "DHA",
    "DHASurvivalAnalysis",
    "EvalSurv",
    "ExtrapolationWarning",
    "HarmonicCoxFitter",
    "HarmonicCoxPH",
    "HarmonicCoxSurvivalAnalysis",
    "Target",
    "datasets",
    "evaluation",
    "inspection",
    "landmark_table",
    "load",
    "losses",
    "nets",
    "plotting",
    "save",
]

# Names load on first use, so that a lifelines user does not wait for torch.
_HOMES = {
    "DHA": "_pycox.dha",
    "DHASurvivalAnalysis": "_estimators._dha",
    "EvalSurv": "_eval_surv",
    "ExtrapolationWarning": "_data.checks",
    "HarmonicCoxFitter": "_fitter",
    "HarmonicCoxPH": "_pycox.cox_ph",
    "HarmonicCoxSurvivalAnalysis": "_estimators._cox",
    "Target": "_data.outcome",
    "landmark_table": "_data.landmarks",
    "load": "_storage.files",
    "save": "_storage.files",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
