"""A fitted model, adjusted to a new cohort."""

import copy

from numpy.typing import ArrayLike

from pycox_dha._curves.recalibration import Recalibration
from pycox_dha._data.outcome import as_outcome
from pycox_dha._scoring._hosts import (
    Model,
    Rows,
    check_same_rows,
    comes_from,
    count_rows,
    unwrap,
)


def recalibrate(model: Model, X: Rows, y: object, *, groups: ArrayLike | None = None) -> Model:
    """Return a copy of a fitted model whose predictions suit the cohort `X` and `y`.

    Each cause's hazard is multiplied by ``exp(a(t) + b s(x, t))``, where ``s`` is the log of the
    model's own hazard. So the intercept, the shape in time and the spread of the risks are
    fitted again, and what each column does is not. Judge the result on rows other than these.

    Parameters
    ----------
    model
        A fitted model of this package, also inside a pipeline or a search. It is not changed.
    X : n rows
        The new cohort's covariates, as the model takes them.
    y : n rows
        Its outcome, of any kind that the model can be fitted to, with any weights.
    groups : shape (n,), optional
        The subject of each row.

    Returns
    -------
    model
        A copy of the same class, which `save` takes. Its intervals allow for both cohorts.
    """
    check_same_rows(X, y, groups)
    result = copy.deepcopy(model)
    inner, rows = unwrap(result, X)
    if not comes_from(inner, "pycox_dha"):
        raise TypeError(
            f"recalibrate takes this package's models, and not a {type(inner).__name__}. "
            "`HarmonicCoxFitter(gamma=1)` is an ordinary Cox model."
        )
    source = inner._query(rows).source
    outcome = as_outcome(
        y, n_causes=source.n_causes, n_rows=count_rows(rows), groups=groups, intervals=True
    )
    inner._scope = inner._scope.plus(Recalibration.fit(source, outcome))
    return result
