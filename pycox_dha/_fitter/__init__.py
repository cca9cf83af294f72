"""Harmonic-mean reweighting behind lifelines' Cox interface.

Data flows from `_design` and `_sample` (a DataFrame as arrays) through `_likelihood` and
`_equation` (the maths) to `_newton` or `_refit` (the solvers) and `_estimate` (the results).
`_model` is the public class, and the other modules report on it or store it.
"""

from pycox_dha._fitter._model import HarmonicCoxFitter

__all__ = ["HarmonicCoxFitter"]
