"""The command with no arguments: DHA beside Cox, on a trial whose hazards are not proportional.

`study` computes, and `run` words what it found. `docs/images/overview.py` draws the same `Study`.
"""

import textwrap
from argparse import Namespace
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter
from lifelines.statistics import proportional_hazard_test
from numpy.typing import ArrayLike
from sklearn.model_selection import StratifiedKFold
from sksurv.datasets import load_veterans_lung_cancer

from pycox_dha import evaluation, inspection
from pycox_dha._cli.models import build

SCORE, GOOD, POOR = "Karnofsky score", 80, 40
HORIZONS = (30, 90, 180)
_RATIO_DAYS = (7, *HORIZONS)
_N_FOLDS, _N_REPEATS = 5, 2
_LIMITS = ["value", "lower", "upper"]
_MODELS = {"DHA": "dha", "Cox": "cox"}
_METRICS = {"uno_c": "C-index (Uno)", "brier": "Brier score"}
_COLUMNS = {
    "Karnofsky_score": SCORE,
    "Celltype": "Cell type",
    "Age_in_years": "Age",
    "Months_from_Diagnosis": "Months from diagnosis",
    "Prior_therapy": "Prior therapy",
    "Treatment": "Treatment",
}


@dataclass(frozen=True)
class Study:
    """The trial, and what was learnt from it.

    Attributes
    ----------
    models
        DHA and Cox by name, each fitted to all rows.
    schoenfeld_p
        lifelines' test of whether the score's hazard ratio is constant.
    importance
        As from `inspection.importance`, for DHA, with each row held out once.
    scores
        As from `evaluation.summarize`, with Cox as the reference.
    """

    X: pd.DataFrame
    y: pd.DataFrame
    models: dict[Hashable, Any]
    schoenfeld_p: float
    importance: pd.DataFrame
    scores: pd.DataFrame

    def hazard_ratio(self, name: Hashable, days: ArrayLike) -> pd.DataFrame:
        """Return one model's ratio of a poor score to a good one, as from `inspection.contrast`."""
        table = inspection.contrast(self.models[name], self.X, SCORE, GOOD, POOR, times=days)
        return table[table["measure"] == "hazard_ratio"]

    @property
    def patients(self) -> pd.DataFrame:
        """Two patients with a good and a poor score, and otherwise the median or the commonest."""
        usual = self.X.mode().iloc[0].to_dict() | self.X.median(numeric_only=True).to_dict()
        rows = {f"Score {score}": usual | {SCORE: score} for score in (GOOD, POOR)}
        return pd.DataFrame.from_dict(rows, orient="index")


def study(seed: int = 0) -> Study:
    """Fit and cross-validate both models. The `seed` sets the folds and DHA's net."""
    X, outcome = load_veterans_lung_cancer()
    X = X.rename(columns=_COLUMNS)
    y = pd.DataFrame({"duration": outcome["Survival_in_days"], "event": outcome["Status"]})
    models: dict[Hashable, Any] = {
        name: build(kind, verbose=False).set_params(random_state=seed).fit(X, y)
        for name, kind in _MODELS.items()
    }
    folds = evaluation.compare(
        models,
        X,
        y,
        times=HORIZONS,
        metrics=list(_METRICS),
        cv=_N_FOLDS,
        n_repeats=_N_REPEATS,
        verbose=False,
        random_state=seed,
    )
    scores = evaluation.summarize(folds[folds["metric"].isin(_METRICS)], reference="Cox")
    return Study(X, y, models, _schoenfeld_p(X, y), _importance(X, y, seed), scores)


def run(_: Namespace) -> None:
    """Print the study."""
    _say(
        "The Veterans' Administration lung cancer trial (Kalbfleisch and Prentice), which ships "
        "with scikit-survival. Fitting Deep Hazard Analysis (DHA) and a plain Cox model ..."
    )
    found = study()
    print(f"{len(found.X)} patients, {found.y['event'].sum()} deaths. Brackets hold 95% intervals.")
    for number, section in enumerate([_ratios, _risks, _drivers, _scores], 1):
        title, table, reading = section(found)
        print(f"\n{number}. {title}\n\n{textwrap.indent(table.to_string(), '   ')}\n")
        _say(reading, indent="   ")
    print("\nFor your own data, see `pycox-dha fit --help` and `pycox-dha --help`.")


def _schoenfeld_p(X: pd.DataFrame, y: pd.DataFrame) -> float:
    rows = pd.get_dummies(X, drop_first=True, dtype=float).join(y)
    test = proportional_hazard_test(CoxPHFitter().fit(rows, *y), rows, time_transform="km")
    return float(test.summary.loc[SCORE, "p"])


def _importance(X: pd.DataFrame, y: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Average over folds, since one fifth of this trial is too few rows to judge by."""
    tables = []
    for train, test in StratifiedKFold(_N_FOLDS, shuffle=True, random_state=seed).split(X, y.event):
        model = build("dha", verbose=False).set_params(random_state=seed)
        model.fit(X.iloc[train], y.iloc[train])
        tables.append(inspection.importance(model, X.iloc[test], y.iloc[test], times=HORIZONS))
    folds = pd.concat(tables).set_index("column")
    value = folds["value"].groupby("column").mean()
    # Each fold's interval is for its fitted model, from its own rows, so their variances add.
    reach = (folds["upper"] - folds["lower"]).div(2).pow(2).groupby("column").sum() ** 0.5
    reach /= _N_FOLDS
    table = pd.DataFrame({"value": value, "lower": value - reach, "upper": value + reach})
    return table.sort_values("value", ascending=False).reset_index()


type Section = tuple[str, pd.DataFrame, str]  # a title, a table, and how to read it


def _ratios(found: Study) -> Section:
    ratios = {name: found.hazard_ratio(name, _RATIO_DAYS) for name in found.models}
    cells = {name: _cells(own[_LIMITS], "3.1f") for name, own in ratios.items()}
    dha, p = ratios["DHA"], found.schoenfeld_p
    first, last = dha["value"].iloc[[0, -1]]
    clear = [f"{day:g}" for day in dha["time"][(dha["lower"] > 1) | (dha["upper"] < 1)]]
    return (
        f"Hazard ratio of a Karnofsky score of {POOR} (disabled) against {GOOD} (active)",
        pd.DataFrame(cells, [f"Day {day}" for day in _RATIO_DAYS]),
        f"DHA's ratio {'falls' if last < first else 'rises'} from {first:.1f} to {last:.1f}, and "
        f"its interval excludes 1 on {_named('day', clear)}. Cox's is constant by assumption, "
        f"which the Schoenfeld test {'rejects' if p < 0.05 else 'does not reject'} (p = {p:.1g}).",
    )


def _risks(found: Study) -> Section:
    patients = found.patients
    risks = np.stack(found.models["DHA"].predict_risk_interval(patients, HORIZONS), axis=-1)
    cells = {name: _cells(own, "3.0%") for name, own in zip(patients.index, risks, strict=True)}
    shared = patients.drop(columns=SCORE).iloc[0].items()
    facts = (f"{name.lower()} {v if isinstance(v, str) else f'{v:g}'}" for name, v in shared)
    return (
        "DHA's risk of death for two patients who differ only in that score",
        pd.DataFrame(cells, [f"By day {day}" for day in HORIZONS]),
        f"Both have: {', '.join(facts)}.",
    )


def _drivers(found: Study) -> Section:
    table = found.importance
    cells = _cells(table[_LIMITS], "z6.3f")
    return (
        "What drives DHA's risks: the rise in held-out Brier score when a column is shuffled",
        pd.DataFrame({"Rise": cells}, list(table["column"])),
        f"The interval is above 0 for {_named('column', table['column'][table['lower'] > 0])}.",
    )


def _scores(found: Study) -> Section:
    dha, cox = (found.scores[found.scores["model"] == name] for name in _MODELS)
    limits = dha[["difference", "difference_lower", "difference_upper"]].to_numpy()
    cells = {
        "DHA": [f"{mean:.3f}" for mean in dha["mean"]],
        "Cox": [f"{mean:.3f}" for mean in cox["mean"]],
        "DHA less Cox": _cells(limits, "+z.3f"),
    }
    names = [f"{_METRICS[row.metric]}, day {row.time:g}" for row in dha.itertuples()]
    gains = limits[:, 1:].T * np.where(dha["metric"] == "brier", -1, 1)
    n_better, n_worse = (gains > 0).all(axis=0).sum(), (gains < 0).all(axis=0).sum()
    return (
        f"Held-out scores, from {_N_REPEATS} rounds of {_N_FOLDS}-fold cross-validation",
        pd.DataFrame(cells, names),
        f"A higher C-index and a lower Brier score are better. Of these {len(dha)} differences, "
        f"{len(dha) - n_better - n_worse} could be chance. The interval favours DHA in {n_better} "
        f"and Cox in {n_worse}.",
    )


def _cells(limits: ArrayLike, spec: str) -> list[str]:
    """Write out each row of a value, its lower limit and its upper limit."""
    rows = np.asarray(limits)
    return [f"  {value:{spec}} ({low:{spec}} to {high:{spec}})" for value, low, high in rows]


def _named(noun: str, names: Iterable[str]) -> str:
    """Return such words as "no day", "day 7" or "days 7, 30 and 90"."""
    if not (names := [*names]):
        return f"no {noun}"
    *others, last = names
    return f"{noun}s {', '.join(others)} and {last}" if others else f"{noun} {last}"


def _say(text: str, indent: str = "") -> None:
    print(textwrap.fill(text, 96, initial_indent=indent, subsequent_indent=indent), flush=True)
