"""The figures of calibration curves and of net benefit."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from test_evaluation_outcomes import Known, draw

from pycox_dha import plotting
from pycox_dha.evaluation import calibration, net_benefit

NAMES = ["_first", r"$\oops$ " + "a long name, " * 8 + "end"]
MODELS = dict(zip(NAMES, [Known(2), Known(2, "b")], strict=True))
X, Y, _ = draw(800, 2)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def legend(ax):
    """Return the legend's texts, once it is seen to lie in the figure and above the axes."""
    ax.figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    assert ax.get_window_extent().y1 <= box.y0 < box.y1 <= ax.figure.bbox.y1
    assert box.x1 <= ax.figure.bbox.x1
    return [text.get_text().replace("\n", " ") for text in ax.get_legend().get_texts()]


def test_a_curve_has_its_band_its_groups_and_its_histogram():
    groups, curve = (calibration(MODELS, X, Y, 3, smooth=smooth) for smooth in (False, True))
    ax = plotting.plot_calibration(pd.concat([groups, curve]), cause=2)
    assert legend(ax) == NAMES
    assert ax.get_xlabel() == "Predicted risk of cause 2 by time 3"
    first = curve.query("model == '_first' and cause == 2")
    np.testing.assert_allclose(ax.lines[0].get_xydata(), first[["predicted", "observed"]])
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == first["upper"].max()
    heights, _, floor = ax.patches[0].get_data()
    np.testing.assert_allclose((heights - floor) / (heights - floor).sum(), first["n"] / 800)
    assert heights.max() < 0 == min(ax.get_yticks())
    assert ax.containers[0].lines[0].get_color() == ax.lines[0].get_color()


def test_decision_curves_lie_beside_treating_all_and_none():
    table = net_benefit(MODELS, X, Y, 3)
    ax = plotting.plot_net_benefit(table, cause=2)
    assert legend(ax) == [*NAMES, "Treat all", "Treat none"]
    first = table.query("model == '_first' and cause == 2")
    np.testing.assert_allclose(ax.lines[0].get_xydata(), first[["threshold", "net_benefit"]])
    np.testing.assert_allclose(ax.lines[2].get_ydata(), first["treat_all"])
    assert legend(plotting.plot_net_benefit(first.drop(columns="model")))[0] == "Model"
    with pytest.raises(ValueError, match="cause must be one of 1, 2"):
        plotting.plot_net_benefit(table, cause=3)
