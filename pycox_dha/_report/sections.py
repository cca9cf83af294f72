"""The sections of a report, from the tables of `evaluation` and `inspection`."""

from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha import inspection, plotting
from pycox_dha._data.checks import as_times, check_cause, select_columns
from pycox_dha._report.blocks import Cell, Grid, Picture, Section, estimate, number, picture
from pycox_dha._report.drift import LEAST_ROWS, Profile, drift_grid, has_levels, remembered
from pycox_dha._scoring._calibration import calibration_table, quantile_groups
from pycox_dha._scoring._hosts import Model, Rows, take_rows
from pycox_dha._scoring._intervals import interval, observed_interval
from pycox_dha._scoring._metrics import METRICS
from pycox_dha._scoring._net_benefit import net_benefit_table
from pycox_dha._scoring._plan import event_times, round_times
from pycox_dha._scoring._results import reference_of
from pycox_dha._scoring._score import score_table
from pycox_dha._scoring._validation import prepare
from pycox_dha.inspection._importance import importance_table
from pycox_dha.inspection._table import MOST_CELLS, Table

_MOST_TIMES, _MOST_EXPLAINED, _MOST_EFFECTS = 6, 3, 4
_MOST_COLUMNS, _EFFECT_ROWS = 200, 2000
_CALIBRATION_GROUPS = 5
_GROUPS = ("Lowest quarter", "Second", "Third", "Highest quarter")
# Each metric's name, and the value that a calibrated model has.
_SHOWN = {
    "uno_c": ("Concordance (Uno's C)", None),
    "auc": ("AUC", None),
    "brier": ("Brier score", None),
    "ipa": ("Gain over no model (IPA)", None),
    "observed_expected": ("Observed over expected", 1),
    "calibration_slope": ("Calibration slope", 1),
    "ici": ("Calibration error (ICI)", None),
    "log_likelihood": ("Log-likelihood of a subject", None),
}


class Contents:
    """Works out a report. The arguments are those of `report`, with the rest in `asked`."""

    def __init__(
        self,
        models: Mapping[Any, Model],
        X: Rows,
        y: object,
        times: ArrayLike | None,
        cause: int | None,
        reference: Hashable | None,
        level: float,
        asked: dict[str, Any],
    ) -> None:
        self._models, self._X, self._level = models, X, level
        given = None if times is None else as_times(times)
        rows, sources = prepare(models, X, y, given, reference, **asked)
        self._times = round_times(event_times(rows.outcome)) if given is None else np.unique(given)
        if given is None and rows.after is not None:  # Times left are rounded to the horizons.
            rows, sources = prepare(models, X, y, self._times, reference, **asked)
        self._rows, self._sources, self._reference = rows, sources, reference_of(models, reference)
        if len(self._times) > _MOST_TIMES:
            raise ValueError(f"A report has room for {_MOST_TIMES} times. For more, use `score`.")
        every = range(1, rows.n_causes + 1)
        self._causes = every if cause is None else [check_cause(cause, rows.n_causes)]
        metrics = [
            name for name in _SHOWN if (name == "log_likelihood") == bool(rows.likelihood_only)
        ]
        plan = rows.plan(metrics, self._times)
        for source in sources.values():
            source.warn_past(plan.horizons)
        plans = dict.fromkeys(sources, plan)
        self.scores = score_table(rows, sources, plans, level, reference, paired=True)

    def sections(self, X_train: Rows) -> list[Section]:
        """Return every section that the outcome and the models allow."""
        result = [self._cohort(), *self._columns(X_train), self._scores()]
        if not self._rows.likelihood_only:
            result += [self._calibration(), self._decisions(), self._low_risk()]
        return [*result, *self._drivers()]

    def _cohort(self) -> Section:
        rows, outcome = self._rows, self._rows.outcome
        facts = {"Rows": len(outcome)}
        if (n_subjects := len(np.unique(rows.units))) < len(outcome):
            facts["Subjects"] = n_subjects
        for cause in range(1, rows.n_causes + 1):
            facts["Events" + self._of(cause)] = int(np.sum(outcome.events == cause))
        facts["Rows with no event"] = int(np.sum(outcome.events == 0))
        lines = [[Cell(name), Cell(f"{count:,}")] for name, count in facts.items()]
        low, middle, high = map(number, np.quantile(outcome.exits, [0.25, 0.5, 0.75]))
        lines.append([Cell("Median time observed"), Cell(middle, f"middle half: {low} to {high}")])
        grids, remarks = [Grid("", [], lines)], []
        if rows.after is not None:
            remarks.append(
                "Times count from each row's time already survived. "
                f"{rows.n_given - len(outcome):,} rows had ended by then, and are left out."
            )
        if rows.likelihood_only:
            remarks.append(f"Only the likelihood can score {rows.likelihood_only}.")
        else:
            lines = []
            for cause, time in self._cases():
                sample = rows.sample(time, cause)
                risk = estimate(sample.observed.value, *observed_interval(sample, self._level))
                counts = [Cell(f"{count:,}") for count in sample.counts[1:]]
                lines.append([Cell(f"Time {time:g}" + self._of(cause, ",")), risk, *counts])
            header = ["Horizon", "Observed risk", "Events by then", "Still at risk", "Excluded"]
            grids.append(Grid("", header, lines))
            remarks.append(f"Censoring weights: {rows.note}.")
        guide = (
            "The rows that the models were tried on. A score is less sure where there are few "
            "events, or few rows still at risk. Excluded rows could never have been followed so "
            "long."
        )
        return Section("The cohort", guide, grids, [], remarks)

    def _columns(self, X_train: Rows) -> Iterator[Section]:
        if not self._tables:
            return
        columns = list(dict.fromkeys(c for own in self._tables.values() for c in own.columns))
        frame, training = next(iter(self._tables.values())).frame[columns], {}
        if X_train is not None:
            earlier = select_columns(Table.read(X_train), columns)
            training = {name: Profile.of(own, has_levels(own)) for name, own in earlier.items()}
        else:
            for name, table in reversed(self._tables.items()):
                training |= remembered(self._models[name], table.columns)
        grid, remarks = drift_grid(frame.iloc[self._rows.rows], training)
        guide = (
            "Each number's median and middle half, and each category's commonest levels. Drift is "
            "the shift from the training rows in standard deviations, and is marked from 0.25 if "
            "chance cannot explain it. It is no fault in itself, but may explain poor calibration."
        )
        yield Section("Missing values and drift", guide, [grid], [], remarks)

    def _scores(self) -> Section:
        table, grids = self.scores, []
        others = [name for name in self._models if name != self._reference]
        header = [*map(str, self._models), *(f"{name} minus {self._reference}" for name in others)]
        for cause, time in [(1, np.nan)] if self._rows.likelihood_only else self._cases():
            part = table if np.isnan(time) else self._pick(table, cause, time)
            lines = []
            for metric, own in part.groupby("metric", sort=False):
                name, ideal = _SHOWN[metric]
                cells, records = [Cell(name)], own.to_dict("records")
                for row in records:
                    is_off = ideal is not None and (row["lower"] > ideal or row["upper"] < ideal)
                    cells.append(estimate(row["value"], row["lower"], row["upper"], is_off))
                for row in (row for row in records if row["model"] != self._reference):
                    limits = row["difference_lower"], row["difference_upper"]
                    cells.append(estimate(row["difference"], *limits))
                lines.append(cells)
            caption = "" if np.isnan(time) else self._caption(cause, time)
            grids.append(Grid(caption, ["Score", *header], lines))
        guide = (
            "Concordance and the AUC say how well people are ranked: 0.5 is chance, and 1 perfect. "
            "The Brier score is the squared error of the risks, and the IPA the share of it that "
            "is saved over giving everyone the same risk. Observed over expected, and the slope, "
            "should be 1, and are marked where their interval rules that out. Above 1 the first "
            "means that risks are too low. Below 1 the second means that they are too extreme. The "
            "ICI is the mean distance between predicted and observed risk."
        )
        if self._rows.likelihood_only:
            guide = "Higher is better. The number means something only beside another model's."
        return Section("Scores", guide, grids, [], [])

    def _calibration(self) -> Section:
        build = partial(calibration_table, self._rows, self._sources, self._times, self._level)
        tables = (
            [build(None), build(_CALIBRATION_GROUPS)] if len(self._models) == 1 else [build(None)]
        )
        pictures = []
        for cause, time in self._cases():
            table = self._pick(pd.concat(tables, ignore_index=True), cause, time)
            if "risk_group" in table:
                table = table[table["risk_group"].isna() | (table["n"] >= LEAST_ROWS)]
            pictures.append(picture(self._caption(cause, time), plotting.plot_calibration, table))
        guide = (
            "Of those given a risk of 20%, a fifth should have the event, so a curve should "
            "follow the diagonal. Above it the model understates the risk. Trust the curve where "
            "the strip beneath it shows many people."
        )
        return Section("Calibration", guide, [], pictures, [])

    def _decisions(self) -> Section:
        whole = net_benefit_table(self._rows, self._sources, self._times, self._level)
        pictures = []
        for cause, time in self._cases():
            table = self._pick(whole, cause, time)
            pictures.append(picture(self._caption(cause, time), plotting.plot_net_benefit, table))
        guide = (
            "Pick the risk at which you would act. There, the highest line is the best policy. A "
            "net benefit of 0.05 is worth catching 5 events in 100 people, with no needless "
            "action."
        )
        return Section("Decision curves", guide, [], pictures, [])

    def _low_risk(self) -> Section:
        time, grids = self._times[-1], []
        found = {name: list(self._rows.risks(own, time)) for name, own in self._sources.items()}
        for cause in self._causes:
            sample, lines = self._rows.sample(time, cause), []
            risks = [own[cause - 1][1] for own in found.values()]
            quarters = quantile_groups(np.mean(risks, axis=0), len(_GROUPS), sample.mass)
            for label, members in quarters.items():
                group = sample.within(members)
                if group.counts.n < LEAST_ROWS:
                    continue
                name = _GROUPS[int(label.partition("-")[0]) * len(_GROUPS) // 100]
                limits = observed_interval(group, self._level)
                cells = [Cell(name), Cell(f"{group.counts.events:,}", f"of {group.counts.n:,}")]
                cells.append(estimate(group.observed.value, *limits))
                for risk in risks:
                    mean, auc = group.baseline_mean(risk).value, METRICS["auc"].compute(group, risk)
                    cells.append(Cell(f"{mean:#.3g}", flagged=mean < limits[0] or mean > limits[1]))
                    cells.append(estimate(auc.value, *interval(group, auc, self._level, "logit")))
                lines.append(cells)
            header = [f"{name}: {what}" for name in found for what in ("predicted", "AUC")]
            header = ["Risk group", "Events", "Observed risk", *header]
            grids.append(Grid(self._caption(cause, time), header, lines))
        guide = (
            "Overall scores are mostly about high-risk people. Here the rows are in quarters by "
            "the models' mean risk. A mean prediction is marked if it is outside the observed "
            "risk's interval. The AUC within a quarter is always far below the overall one, so use "
            "it only to compare models."
        )
        return Section("Low and high risk", guide, grids, [], [])

    def _drivers(self) -> Iterator[Section]:
        pictures, remarks = list[Picture](), []
        for rank, (name, table) in enumerate(self._tables.items()):
            width = len(table.columns)
            if (
                rank >= _MOST_EXPLAINED
                or width > _MOST_COLUMNS
                or width * table.frame.size > MOST_CELLS
            ):
                remarks.append(f"{name} would take long here. See inspection.importance.")
                continue
            for cause in [None] if self._rows.likelihood_only else self._causes:
                own = Table(self._models[name], self._X, cause if self._rows.n_causes > 1 else None)
                ranked = importance_table(own, self._rows, self._times, self._level)
                caption = f"{name}: what it leans on" + self._of(cause, ",")
                pictures.append(picture(caption, plotting.plot_importance, ranked, most=12))
                if not rank and self._rows.after is None:
                    chosen = ranked["column"][(ranked["lower"] > 0) | (ranked.index == 0)]
                    for column in chosen[:_MOST_EFFECTS]:
                        pictures += self._effect(name, column, own.cause)
        guide = (
            "Importance is the score that is lost when a column is shuffled. Columns that say the "
            "same thing share it. The other figures give the mean risk if everyone had one value "
            "of a column. They describe the model, and do not show what a change would cause."
        )
        if self._tables:
            yield Section("What drives the risk", guide, [], pictures, remarks)

    def _effect(self, name: Hashable, column: Hashable, cause: int | None) -> list[Picture]:
        table, values = self._tables[name], None
        counts = table.frame[column].value_counts()
        if (levels := table.levels(column)) is not None or len(counts) <= 2 * LEAST_ROWS:
            common = counts.index[counts >= LEAST_ROWS][:LEAST_ROWS]
            values = [v for v in levels or sorted(common) if v in common and table.knows(column, v)]
            if not values:
                return []
        rows = np.random.default_rng(0).permutation(len(table.frame))[:_EFFECT_ROWS]
        weights = self._rows.given.weights
        effect = inspection.partial_effect(
            self._models[name],
            take_rows(self._X, rows),
            column,
            values,
            times=self._times[-1],
            cause=cause,
            level=self._level,
            sample_weight=None if weights is None else weights[rows],
        )
        caption = f"{name}: risk by {column}" + self._of(cause, ",")
        return [picture(caption, plotting.plot_partial_effect, effect)]

    @cached_property
    def _tables(self) -> dict[Hashable, Table]:
        """The columns of each model that is no mere table of predictions, if `X` has columns."""
        if isinstance(self._X, tuple) or np.ndim(self._X) != 2 or hasattr(self._X, "tocsc"):
            return {}
        fitted = (name for name, source in self._sources.items() if source.model is not None)
        return {name: Table(self._models[name], self._X, None) for name in fitted}

    def _cases(self) -> list[tuple[int, float]]:
        return [(cause, time) for cause in self._causes for time in self._times]

    def _pick(self, table: pd.DataFrame, cause: int, time: float) -> pd.DataFrame:
        return table[(table["time"] == time) & (table.get("cause", cause) == cause)]

    def _of(self, cause: int | None, link: str = " of") -> str:
        return f"{link} cause {cause}" * (self._rows.n_causes > 1 and cause is not None)

    def _caption(self, cause: int, time: float) -> str:
        return f"Risk{self._of(cause)} by time {time:g}"
