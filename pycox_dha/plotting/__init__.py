"""Figures of predictions, explanations and validation. Each takes `ax` and returns the axes."""

from pycox_dha.plotting._curves import plot_density, plot_hazard, plot_incidence, plot_survival
from pycox_dha.plotting._fitter import plot_hazard_ratios, plot_weights
from pycox_dha.plotting._validation import plot_calibration, plot_net_benefit, plot_risk_groups

__all__ = [
    "plot_calibration",
    "plot_density",
    "plot_hazard",
    "plot_hazard_ratios",
    "plot_incidence",
    "plot_net_benefit",
    "plot_risk_groups",
    "plot_survival",
    "plot_weights",
]
