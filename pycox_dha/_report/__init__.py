"""A validation as one HTML file."""

import os
import warnings
from collections.abc import Hashable, Mapping
from datetime import date
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import ExtrapolationWarning, check_level, warn
from pycox_dha._scoring._hosts import Model, Rows
from pycox_dha._scoring._validation import CensoringChoice
from pycox_dha._storage.files import replacing


def report(
    models: Model | Mapping[Any, Model],
    X: Rows,
    y: object,
    path: str | os.PathLike[str],
    *,
    times: ArrayLike | None = None,
    cause: int | None = None,
    reference: Hashable | None = None,
    censoring: CensoringChoice = "auto",
    conditional_after: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    X_train: Rows = None,
    level: float = 0.95,
    title: str = "Validation report",
) -> pd.DataFrame:
    """Write the validation of fitted models on held-out rows, as one HTML file.

    It has the cohort, its gaps and its drift from the training rows, scores with intervals,
    calibration, decision curves, the low-risk groups, and what drives each model. It needs no
    network, and holds no one's row.

    Parameters
    ----------
    models
        A fitted model, its predictions, or a dict of names and either, as in `score`.
    X : n rows, or None
        The held-out covariates, as the model takes them. Predictions need them only for the
        censoring weights.
    y : n rows
        The held-out outcome, in any form that `score` takes.
    path
        The file to write. An earlier one is replaced only once the new one is complete.
    times : optional
        Up to six horizons. The default is round numbers near the quartiles of the event times.
    cause : optional
        One of the competing causes, counted from 1. The default is each in turn.
    reference : optional
        The name of the model that the others in a dict are compared with. The default is the first.
    censoring
        Where the censoring weights come from, as in `score`. ``"km"`` is Kaplan-Meier, and
        ``"auto"`` also allows for columns of `X` that predict censoring.
    conditional_after : scalar or shape (n,), optional
        The time already survived. Only rows still followed then are scored, and horizons count from
        there.
    groups : shape (n,), optional
        The subject of each row. Intervals count a subject's rows as one.
    X_train : optional
        The training rows, to show drift from. This package's estimators and fitter do without.
    level
        The confidence of the intervals, between 0 and 1.
    title
        The heading of the page.

    Returns
    -------
    DataFrame
        The table of `score` that the report shows.
    """
    import jinja2

    from pycox_dha._report.sections import Contents

    check_level(level)
    named: Mapping[Any, Model] = models if isinstance(models, Mapping) else {"Model": models}
    asked = {"censoring": censoring, "conditional_after": conditional_after, "groups": groups}
    with replacing(path) as file:
        with warnings.catch_warnings(record=True, action="always") as caught:
            contents = Contents(named, X, y, times, cause, reference, level, asked)
            sections = contents.sections(X_train)
        distinct = {str(each.message): each.category for each in caught}
        for message, category in distinct.items():
            warn(message, category)
        loader = jinja2.PackageLoader(__name__, ".")
        pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
        page = pages.get_template("page.html").render(
            title=title,
            today=date.today().isoformat(),
            confidence=f"{100 * level:g}%",
            # Other warnings can quote a person's value.
            cautions=[text for text, kind in distinct.items() if kind is ExtrapolationWarning],
            sections=sections,
        )
        file.write(page.encode(errors="replace"))
    return contents.scores
