"""A fitted `HarmonicCoxFitter` as JSON values and numeric arrays, with no training rows."""

from typing import Any

import numpy as np

from pycox_dha._data.labels import decode_labels, encode_labels
from pycox_dha._fitter._design import Design
from pycox_dha._fitter._estimate import Estimate
from pycox_dha._fitter._fit import Fit, Settings
from pycox_dha._fitter._model import HarmonicCoxFitter
from pycox_dha._fitter._sample import Roles
from pycox_dha._fitter._stored_formula import formula_from_state, formula_to_state


def to_state(fitter: HarmonicCoxFitter) -> dict[str, Any]:
    """Return nested dicts and lists of JSON scalars and numeric arrays."""
    if "_fit" not in vars(fitter):
        raise ValueError("This HarmonicCoxFitter is not fitted. Call `fit` before saving it.")
    fit = fitter._fit
    formula = fit.design.formula
    return {
        "formula": None if formula is None else formula_to_state(formula),
        "settings": _pack(vars(fit.settings)),
        "arguments": _pack(
            {"strata": fitter._default_strata, "alpha": fitter.alpha, "label": fitter.label}
        ),
        "roles": encode_labels(fit.roles),
        "columns": encode_labels(fit.design.typical),
        "typical": encode_labels(fit.design.typical.values()),
        "strata": encode_labels(fit.stratum_labels),
        "estimate": _pack(fit.estimate.__getstate__()),
        "unweighted": _pack(fit.unweighted.__getstate__()),
        "timeline": None if fit.timeline is None else fit.timeline.copy(),
        "time": fit.time,
    }


def from_state(state: dict[str, Any]) -> HarmonicCoxFitter:
    """Rebuild the fitter that `to_state` was given."""
    typical = dict(
        zip(decode_labels(state["columns"]), decode_labels(state["typical"]), strict=True)
    )
    design = Design(typical, None)
    if state["formula"] is not None:
        design = Design(typical, formula_from_state(state["formula"], design.typical_rows()))
    settings = _unpack(state["settings"])
    fit = Fit(
        settings=Settings(**settings),
        roles=Roles(*decode_labels(state["roles"])),
        design=design,
        stratum_labels=decode_labels(state["strata"]),
        estimate=Estimate(**_unpack(state["estimate"])),
        unweighted=Estimate(**_unpack(state["unweighted"])),
        timeline=state["timeline"],
        time=state["time"],
        weights=None,
    )
    return HarmonicCoxFitter(**settings, **_unpack(state["arguments"]))._adopt(fit)


def _pack(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.copy() if isinstance(value, np.ndarray) else encode_labels([value])[0]
        for name, value in values.items()
    }


def _unpack(packed: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value if isinstance(value, np.ndarray) else decode_labels([value])[0]
        for name, value in packed.items()
    }
