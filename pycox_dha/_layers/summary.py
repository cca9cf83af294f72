"""What a fit kept, in the user's own column names."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from pycox_dha._data.table import Layout
from pycox_dha._layers.newton import Newton

_CLEAR = 8.0  # a term's squared size over its standard error, from which it is named
_MOST_NAMES = 8


@dataclass(frozen=True)
class Record:
    """One layer: whether it was kept, its `Verdict`, and a few words on what it holds."""

    layer: str
    kept: bool
    share: float
    gain: float
    error: float
    detail: str


def describe_terms(newton: Newton, layout: Layout) -> str:
    """Name the columns with the clearest effects, and say what kind each has."""
    design, n_smooth, n = newton.blocks.design, newton.shapes.n_smooth, len(layout.names)
    clarity, p = _clarity(newton)[:, : design.n_own], len(design.used)
    owners, kinds = layout.owners[design.columns.origins], dict[str, np.ndarray]()
    for word, shapes, first in (
        ("", slice(1), 0),
        ("curved", slice(1), p),
        ("changes with time", slice(1, 1 + n_smooth), 0),
        ("spikes or steps", slice(1 + n_smooth, None), 0),
    ):
        kinds[word] = np.bincount(owners[first:], clarity[shapes, first:].sum(axis=0), n)
    total, levels = sum(kinds.values()) - kinds["curved"], np.zeros(n)
    for r, quadratic in zip(newton.regressions, newton.quadratics, strict=True):
        if len(r.levels):
            levels[layout.coded] += np.bincount(
                r.category, r.levels**2 * quadratic.level_hessian.diagonal()
            )
    total, sizes, parts = total + levels, dict(zip(layout.coded, layout.n_levels, strict=False)), []
    for column in np.argsort(-total, kind="stable")[: np.count_nonzero(total > _CLEAR)]:
        words = [f"{sizes[column]:,} levels"] if column in sizes else []
        words += [word for word, values in kinds.items() if word and values[column] > _CLEAR]
        parts.append(layout.names[column] + (f" ({', '.join(words)})" if words else ""))
    return _listed(parts)


def describe_pairs(newton: Newton, layout: Layout) -> str:
    """Name the pairs of columns with the clearest effects."""
    pairs, totals = newton.blocks.design.pairs, Counter[str]()
    for (a, b), value in zip(
        np.sort(layout.owners[pairs].T), _clarity(newton)[0, -pairs.shape[1] :], strict=True
    ):
        totals[f"{layout.names[a]} x {layout.names[b]}"] += value
    return _listed([name for name, value in totals.most_common() if value > _CLEAR])


def as_text(records: list[Record]) -> str:
    """Return a line for each layer."""
    lines = ["Layer     Kept   Share   Held-out gain in log-likelihood"]
    for r in records:
        gain = "" if np.isnan(r.gain) else f"{r.gain:+,.1f} (SE {r.error:,.1f})"
        share, kept = (f"{r.share:.2f}", "yes") if r.kept else ("", "no")
        lines.append(f"{r.layer:<10}{kept:<7}{share:<8}{gain:<20}  {r.detail}".rstrip())
    return "\n".join(lines)


def _clarity(newton: Newton) -> np.ndarray:
    """Return each squared coefficient times its information, shape (shapes, features)."""
    design, total = newton.blocks.design, 0
    for r, information in zip(newton.regressions, newton.information, strict=True):
        table, axes = r.table(len(design)), slice(design.n_own, design.n_own + len(design.axes))
        table[:, : len(design.used)] += table[:, axes] @ design.axes
        total = total + table**2 * information.T
    return np.asarray(total)


def _listed(parts: list[str]) -> str:
    more = f", and {len(parts) - _MOST_NAMES:,} more" * (len(parts) > _MOST_NAMES)
    return ", ".join(parts[:_MOST_NAMES]) + more if parts else "no one effect stands out"
