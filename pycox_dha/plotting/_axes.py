"""What the figures share: axes, guides, and legends that show users' text as it is."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import ArrayLike

GUIDE: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 1, "zorder": 0}


def new_axes(ax: Axes | None, height: float = 4.8) -> Axes:
    return plt.subplots(figsize=(6.4, height), layout="constrained")[1] if ax is None else ax


def add_band(ax: Axes, line: Line2D, lower: ArrayLike, upper: ArrayLike) -> None:
    """Shade the interval of a `line`, in its colour."""
    limits = np.asarray(lower), np.asarray(upper)
    ax.fill_between(line.get_xdata(), *limits, color=line.get_color(), alpha=0.18, linewidth=0)


def with_confidence(level: float | None) -> str:
    """Return the words that end the name of an axis with intervals."""
    return "" if level is None else f" ({100 * level:g}% interval)"


def as_ratios(ax: Axes, which: str) -> None:
    """Give the ``"x"`` or the ``"y"`` axis a log scale with plain numbers, after drawing on it."""
    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    decades = np.ptp(np.log10(axis.get_view_interval()))
    multiples = (1,) if decades > 2.3 else (1, 2, 5) if decades > 1 else (1, 1.5, 2, 3, 5, 7)
    ticks = LogLocator(subs=multiples) if decades > 0.5 else MaxNLocator(6, steps=[1, 2, 5, 10])
    axis.set_major_locator(ticks)
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def wrap(text: str, width: int = 40) -> str:
    """Break a long label into lines, dropping none of it."""
    return "\n".join(textwrap.fill(line, width) for line in text.split("\n"))


def shifts(n_series: int) -> np.ndarray:
    """Return offsets that set the series side by side around a tick."""
    return (np.arange(n_series) - (n_series - 1) / 2) * 0.6 / n_series


def add_legend(
    ax: Axes, handles: Sequence[Artist], labels: Iterable[object], **placing: Any
) -> Legend:
    """Add to the legend of `ax`, showing labels as they are, with any ``$`` or leading ``_``."""
    texts, earlier = [str(label) for label in labels], ax.get_legend()
    for handle, text in zip(handles, texts, strict=True):
        handle.set_label(text)
    if earlier is not None:
        handles = [*filter(None, earlier.legend_handles), *handles]
        texts = [text.get_text() for text in earlier.get_texts()] + texts
    legend = ax.legend(handles, texts, **placing)
    for entry in legend.get_texts():
        entry.set_parse_math(False)
    return legend


def legend_on_top(ax: Axes, handles: Sequence[Artist], labels: Iterable[object]) -> None:
    """Give the legend room of its own: an automatic one avoids markers, but not error bars."""
    legend = add_legend(
        ax, handles, labels, loc="upper center", ncols=2 if len(handles) == 4 else 3
    )
    figure: Any = ax.get_figure(root=True)
    figure.draw_without_rendering()  # The layout decides what share of the axes the legend takes.
    box = legend.get_window_extent().transformed(ax.transAxes.inverted())
    bottom, top = ax.get_ylim()
    ax.set_ylim(bottom, bottom + (top - bottom) / max(box.y0, 0.2))
