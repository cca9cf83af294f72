"""What the figures share: axes, guides, and legends that show users' text as it is."""

from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.legend import Legend

GUIDE: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 1, "zorder": 0}


def new_axes(ax: Axes | None, height: float = 4.8) -> Axes:
    return plt.subplots(figsize=(6.4, height), layout="constrained")[1] if ax is None else ax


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
