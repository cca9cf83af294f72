"""When a solver stops, and the record of its steps."""

from collections.abc import Mapping
from numbers import Real

from pycox_dha._data.checks import check_count, listed

HISTORY_COLUMNS = ["gamma", "step", "log_likelihood"]


class Progress:
    """The limits in `fit_options`, and one row of `HISTORY_COLUMNS` for each iteration."""

    def __init__(
        self, fit_options: Mapping[str, float] | None, precision: float, show: bool
    ) -> None:
        options = {"precision": precision, "max_steps": 100} | dict(fit_options or {})
        self.precision = options.pop("precision")
        self.max_steps = check_count(options.pop("max_steps"), "fit_options['max_steps']")
        if options:
            raise ValueError(
                f"fit_options {listed(options)} is not supported: the solver sizes its own steps. "
                "The options are 'precision' and 'max_steps'."
            )
        if not isinstance(self.precision, Real) or not float(self.precision) > 0:
            raise ValueError(f"fit_options['precision'] must be above 0, not {self.precision!r}.")
        self.rows: list[tuple[float, float, float]] = []
        self._show: bool = show

    def record(self, gamma: float, step: float, log_likelihood: float) -> None:
        """Note an iteration. `step` is the spread of the change in log risk that it asks for."""
        self.rows.append((gamma, step, log_likelihood))
        if self._show:
            print(f"Iteration {len(self.rows)}: gamma = {gamma:.4g}, step = {step:.2e}")
