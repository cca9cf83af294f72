"""Harmonic-mean reweighting behind lifelines' Cox interface.

Data flows from `_design` and `_sample` (a table as arrays) through `_equation` (the maths) to
`_newton` or `_refit` (the solvers), at the gamma that `_strength` picks, and on to `_estimate` (the
results). `_fit` runs those steps, and its `Fit` is all that a fitted model knows.

`_model` is the public class. The three `_*_methods` modules hold its other methods, each a thin
call on the `Fit`. `_host` holds all use of lifelines' private parts. The table for a paper is
`_ratios`, which reads the formula through `_terms` and the training counts from `_census`.
"""

from pycox_dha._fitter._model import HarmonicCoxFitter

__all__ = ["HarmonicCoxFitter"]
