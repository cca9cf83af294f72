"""Harmonic-mean reweighting behind lifelines' Cox interface.

Data flows from `_design` and `_sample` (a table as arrays) through `_equation` (the maths) to
`_newton` or `_refit` (the solvers), at the gamma that `_strength` picks, and on to `_estimate` (the
results). `_model` is the public class, `_host` holds all use of lifelines' private parts, and the
other modules report on the fit or store it. The table for a paper is `_ratios`, which reads the
formula through `_terms` and the training counts from `_census`.
"""

from pycox_dha._fitter._model import HarmonicCoxFitter

__all__ = ["HarmonicCoxFitter"]
