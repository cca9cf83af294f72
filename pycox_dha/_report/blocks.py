"""What a report is made of: sections of tables, figures and text."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG

_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "pycox-dha", "font.size": 11.5}


class Cell(NamedTuple):
    """A value, some smaller text under it, and whether it calls for attention."""

    text: str
    detail: str = ""
    flagged: bool = False


class Grid(NamedTuple):
    """A table, whose first column names its rows."""

    caption: str
    header: list[str]
    rows: list[list[Cell]]


class Picture(NamedTuple):
    """A figure, as an SVG file in base 64."""

    caption: str
    data: str


class Section(NamedTuple):
    """A heading, how to read what follows, and any remarks on this very cohort."""

    title: str
    guide: str
    grids: list[Grid]
    pictures: list[Picture]
    remarks: list[str]


def picture(caption: str, plot: Callable[..., Axes], *args: Any, **options: Any) -> Picture:
    """Draw a figure in a style of its own, and leave nothing open."""
    with plt.style.context(["default", _STYLE]), plt.ioff(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        figure: Any = plot(*args, **options).get_figure(root=True)
        plt.close(figure)
        # This draws once, where `savefig` would first draw a trial for the layout.
        FigureCanvasSVG(figure).print_svg(file := io.BytesIO(), metadata={"Date": None})
    return Picture(caption, base64.b64encode(file.getvalue()).decode())


def estimate(value: float, lower: float, upper: float, flagged: bool = False) -> Cell:
    """Show a value over its interval, with the digits that the interval's width supports."""
    if np.isnan(value):
        return Cell("not known")
    if np.isnan(lower + upper):
        return Cell(f"{value:.3g}", "no interval")
    digits = int(np.clip(1 - np.floor(np.log10(upper - lower + 1e-9)), 3, 6))
    value_text, *limits = (f"{x:z.{digits}f}" for x in (value, lower, upper))
    return Cell(value_text, " to ".join(limits), flagged)


def number(value: float) -> str:
    """Round to three significant digits, and write it out."""
    if not np.isfinite(value):
        return "not known"
    text = f"{value:z.3g}"
    if 1e3 <= abs(value) < 1e4:  # which may be a year
        return f"{value:.0f}"
    return f"{float(text):,.0f}" if 1e3 <= abs(float(text)) < 1e15 else text


def percent(share: float) -> str:
    """Show a share, without rounding a small one to nothing."""
    return f"{share:.0%}" if share >= 0.0995 or not share else f"{100 * share:.2g}%"
