"""What a fit kept, in the user's own column names."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pycox_dha._data.table import Layout
from pycox_dha._layers.additive import Design
from pycox_dha._layers.regression import Regression

_NOTABLE = 0.05  # the size of a term's log hazard ratios from which it is named
_MOST_NAMES = 8
_WORDS = {
    "curved": "curved",
    "changing": "changes with time",
    "curved and changing": "changes with time",
    "sharp": "spikes or steps",
}


@dataclass(frozen=True)
class Record:
    """One layer: whether it was kept, its `Verdict`, and a few words on what it holds."""

    layer: str
    kept: bool
    share: float
    gain: float
    error: float
    detail: str


def describe_terms(
    regressions: list[Regression], design: Design, layout: Layout, share: float
) -> str:
    """Name the columns with the largest effects, and say what kind each has."""
    n, squares = (
        len(layout.names),
        defaultdict[str, np.ndarray](lambda: np.zeros(len(layout.names))),
    )
    for r in regressions:
        names, values, p = r.names, share * r.values, len(design.used)
        for name, word in _WORDS.items():
            own = names == name
            squares[word] += np.bincount(
                layout.owners[r.features[own] % max(p, 1)], values[own] ** 2, n
            )
        table = share * r.table(len(design))[0]
        lines = table[:p] + table[design.n_own :][: len(design.axes)] @ design.axes
        squares["straight"] += np.bincount(layout.owners[:p], lines**2, n)
        squares["levels"][layout.coded] += (
            np.bincount(r.category, (share * r.levels) ** 2, len(layout.coded)) / layout.n_levels
        )
    sizes, n_levels, parts = (
        np.sqrt(sum(squares.values())),
        dict(zip(layout.coded, layout.n_levels, strict=True)),
        [],
    )
    for column in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= _NOTABLE)]:
        words = [f"{n_levels[column]:,} levels"] if column in n_levels else []
        words += [
            word for word in dict.fromkeys(_WORDS.values()) if squares[word][column] >= _NOTABLE**2
        ]
        parts.append(layout.names[column] + (f" ({', '.join(words)})" if words else ""))
    return _listed(parts)


def describe_pairs(
    regressions: list[Regression], design: Design, layout: Layout, share: float
) -> str:
    """Name the pairs of columns with the largest effects."""
    squares = defaultdict[str, float](float)
    for r in regressions:
        owners = np.sort(layout.owners[design.pairs].T)
        for (a, b), value in zip(owners, share * r.values[r.names == "pairs"], strict=True):
            squares[f"{layout.names[a]} x {layout.names[b]}"] += value**2
    return _listed(
        [
            name
            for name in sorted(squares, key=lambda name: -squares[name])
            if squares[name] >= _NOTABLE**2
        ]
    )


def as_text(records: list[Record]) -> str:
    """Return a line for each layer."""
    lines = ["Layer     Kept   Share   Held-out gain in log-likelihood"]
    for r in records:
        gain = "" if np.isnan(r.gain) else f"{r.gain:+,.1f} (SE {r.error:,.1f})"
        share = f"{r.share:.2f}" if r.kept else ""
        lines.append(
            f"{r.layer:<10}{'yes' if r.kept else 'no':<7}{share:<8}{gain:<20}  {r.detail}".rstrip()
        )
    return "\n".join(lines)


def _listed(parts: list[str]) -> str:
    more = f", and {len(parts) - _MOST_NAMES:,} more" * (len(parts) > _MOST_NAMES)
    return ", ".join(parts[:_MOST_NAMES]) + more if parts else "no large effect"
