"""Draw overview.png from the study that `python -m pycox_dha` prints.

Run `python docs/images/overview.py`.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pycox_dha import plotting
from pycox_dha._cli.demo import GOOD, HORIZONS, POOR, Study, study

DAYS = np.linspace(0, HORIZONS[-1], 61)
STYLE = {
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 12,
    "legend.frameon": False,
}


def draw(found: Study) -> Figure:
    """Return the three panels."""
    with plt.rc_context(STYLE):
        figure, axes = plt.subplots(1, 3, figsize=(12, 3.9), layout="constrained")
        figure.get_layout_engine().set(wspace=0.06, w_pad=0.08, h_pad=0.08)
        for panel, ax in zip([ratio, survival, drivers], axes, strict=True):
            panel(found, ax)
    for ax in axes[:2]:
        ax.set(xlabel="Days", xlim=DAYS[[0, -1]], xticks=DAYS[::10])
    return figure


def ratio(found: Study, ax: Axes) -> None:
    plotting.plot_contrast(found.hazard_ratio("DHA", DAYS[1:]), ax=ax)
    cox = found.hazard_ratio("Cox", HORIZONS[:1])["value"].item()
    ax.legend([ax.lines[0], ax.axhline(cox, color="0.15")], ["DHA", "Cox"], ncols=2)
    ax.set(title="A hazard ratio that changes", ylabel=f"Karnofsky score {POOR} against {GOOD}")


def survival(found: Study, ax: Axes) -> None:
    labels = [f"Karnofsky {score}" for score in (GOOD, POOR)]
    ax.set_prop_cycle(color=["tab:purple", "tab:orange"])
    plotting.plot_survival(found.models["DHA"], found.patients, DAYS, labels=labels, ax=ax)
    ax.set(title="Survival with intervals", ylabel="Survival of two patients")


def drivers(found: Study, ax: Axes) -> None:
    plotting.plot_importance(found.importance, ax=ax)
    ax.set(title="What drives the risk", xlabel="Rise in held-out Brier score\nwhen shuffled")


if __name__ == "__main__":
    draw(study()).savefig(Path(__file__).with_suffix(".png"), dpi=130)
