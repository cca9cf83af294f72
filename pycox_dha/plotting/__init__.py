"""Figures of predictions, explanations and validation. Each takes `ax` and returns the axes."""

from pycox_dha.plotting._curves import plot_density, plot_hazard, plot_incidence, plot_survival
from pycox_dha.plotting._fitter import plot_gamma_path, plot_hazard_ratios, plot_weights
from pycox_dha.plotting._forest import plot_forest
from pycox_dha.plotting._inspection import (
    plot_contrast,
    plot_contributions,
    plot_importance,
    plot_partial_effect,
)
from pycox_dha.plotting._validation import plot_calibration, plot_net_benefit, plot_risk_groups

__all__ = [
    "plot_calibration",
    "plot_contrast",
    "plot_contributions",
    "plot_density",
    "plot_forest",
    "plot_gamma_path",
    "plot_hazard",
    "plot_hazard_ratios",
    "plot_importance",
    "plot_incidence",
    "plot_net_benefit",
    "plot_partial_effect",
    "plot_risk_groups",
    "plot_survival",
    "plot_weights",
]
