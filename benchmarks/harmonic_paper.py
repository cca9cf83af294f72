"""Rebuild the harmonic-mean paper's comparison within the three lowest deciles of risk.

    python benchmarks/harmonic_paper.py [--families Cox DeepSurv] [--output FOLDER]

Each reweighted model is set against its unweighted one on five folds of GBSG, METABRIC and
SUPPORT, twice: in the unweighted model's deciles, and in those of boosted trees fitted on the same
training rows. The second is the fair one, since any model ranks poorly within its own deciles.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any, Self

import cohorts
import pandas as pd
from lifelines import CoxPHFitter
from lifelines.exceptions import StatisticalWarning

from pycox_dha import HarmonicCoxFitter, HarmonicCoxSurvivalAnalysis, plotting
from pycox_dha.evaluation import compare_risk_groups, summarize

COHORTS = ["gbsg", "metabric", "support"]
SHOWN = ["0-10%", "10-20%", "20-30%", "all"]
PAPER = (
    "The paper reports gains in C of 8.4, 6.0 and 6.8% for Cox (KKBOX included), and 5% in the "
    "lowest decile for DeepSurv.\nIt reports Cox's Brier score lower by 1.5, 2.6 and 4.8%."
)


class PaperRecipe(CoxPHFitter):
    """Ten lifelines fits, each weighted by the reciprocal of the last one's partial hazard."""

    def fit(self, df: pd.DataFrame, duration_col: str, event_col: str) -> Self:
        weights = pd.Series(1.0, df.index)
        for _ in range(10):
            rows = df.assign(weight=weights / weights.mean())
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", StatisticalWarning)  # on errors, which go unused
                super().fit(rows, duration_col, event_col, weights_col="weight")
            weights = 1 / self.predict_partial_hazard(df)
        return self


def family(name: str) -> dict[str, Any]:
    """Return the unweighted model first, then its reweighted versions."""
    if name == "Cox":
        return {"plain": CoxPHFitter(), "paper": PaperRecipe(), "default": HarmonicCoxFitter()}
    settings = {"plain": {"gamma": 1}, "eps=0": {"gamma": 10, "eps": 0}, "default": {}}
    return {
        label: HarmonicCoxSurvivalAnalysis(hidden_layers=(32, 32), **options)
        for label, options in settings.items()
    }


def changes(summary: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the change from the plain model in percent, by cohort and averaged over them."""
    rows = summary[(summary["metric"] == metric) & (summary["model"] != "plain")]
    rows = rows.assign(change=100 * rows["difference"] / (rows["mean"] - rows["difference"]))
    keys = ["family", "deciles", "model"]
    table = pd.concat([rows, rows.assign(cohort="mean")]).pivot_table(
        "change", [*keys, "cohort"], "risk_group"
    )
    return table[SHOWN].reindex([*COHORTS, "mean"], level="cohort")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    families = ["Cox", "DeepSurv"]
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "output")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    summaries = []
    for cohort in COHORTS:
        X, y = cohorts.load(cohort)
        for name in args.families:
            for deciles, group_by in [("unweighted", "plain"), ("fair", None)]:
                scores = compare_risk_groups(
                    family(name), X, y, group_by=group_by, cv=cohorts.folds(X), censoring="km"
                )
                summary = summarize(scores, "plain")
                summaries.append(summary.assign(cohort=cohort, family=name, deciles=deciles))
                ax = plotting.plot_risk_groups(scores)
                ax.set_title(f"{name} on {cohort.upper()}, in the {deciles} deciles")
                ax.figure.savefig(args.output / f"harmonic-{cohort}-{name}-{deciles}.png")
    summary = pd.concat(summaries, ignore_index=True)
    summary.to_csv(args.output / "harmonic-paper.csv", index=False)
    for metric, better in [("c_index", "higher"), ("integrated_brier", "lower")]:
        print(f"\nChange in {metric} from the plain model, in percent ({better} is better)")
        print(changes(summary, metric).to_string(float_format="{:+.1f}".format))
    print(f"\n{PAPER}")


if __name__ == "__main__":
    main()
