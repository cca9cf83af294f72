"""`pycox-dha predict`: each row's risks, a chunk at a time."""

import warnings
from argparse import Namespace
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pycox_dha._cli.console import with_progress
from pycox_dha._cli.reading import Chunk, TableFile
from pycox_dha._cli.saved_model import SavedModel
from pycox_dha._cli.tenure import Tenure
from pycox_dha._cli.writing import check_output, write_table
from pycox_dha._curves.query import Query
from pycox_dha._data.checks import check_level, warn


def run(args: Namespace) -> None:
    """Write a row of risks for each row of the file, in its order."""
    check_output(args.output, args.data, args.model)
    level = 0.95 if args.intervals and args.level is None else args.level
    if level is not None:
        check_level(level)
    saved = SavedModel(args)
    roles, horizons = saved.roles, list(dict.fromkeys(args.horizon))
    file = TableFile(args.data, args, [*saved.columns, *roles.columns])
    tenure, causes = Tenure(file, roles, args), roles.causes if len(roles.causes) > 1 else []
    names = [
        f"risk_{np.format_float_positional(horizon, trim='-')}{cause}{limit}"
        for horizon in horizons
        for cause in ["", *(f"_{label}" for label in causes)]
        for limit in (["", "_lower", "_upper"] if level else [""])
    ]
    if roles.id in names:
        raise ValueError(f"The id column has the name of a risk, {roles.id!r}. Rename it.")
    n_rows = n_active = n_late = 0

    def tables() -> Iterator[pa.Table]:
        nonlocal n_rows, n_active, n_late
        for chunk in file.chunks([*saved.columns, *tenure.columns, *filter(None, [roles.id])]):
            after, active = tenure.of(chunk)
            risks = np.full((len(names), len(active)), np.nan)
            if active.any():
                X = saved.covariates({name: chunk[name].take(active) for name in saved.columns})
                query = saved.query(X, None if after is None else after[active])
                if after is not None:
                    n_late += int(
                        np.sum(after[active] + max(horizons) > query.source.times().max())
                    )
                with warnings.catch_warnings():
                    if n_late:  # which has its own warning, with the count
                        warnings.filterwarnings("ignore", "Time .* is past the longest")
                    risks[:, active] = _risks(query, horizons, level)
            n_rows, n_active = n_rows + len(active), n_active + int(active.sum())
            columns = [pa.array(values, mask=~active) for values in risks]
            yield pa.table([_ids(chunk, roles.id, file), *columns], [roles.id or "row", *names])
        if not n_active:
            raise ValueError(
                f"All {n_rows:,} rows have ended or are yet to start, so none can be scored. "
                "If the end is the last contact of those with no event, add --last-contact."
            )

    write_table(args.output, with_progress(tables(), file.n_rows))
    since = f"from {args.cutoff}" if args.cutoff else f"after each row's {args.tenure!r}"
    since = since if args.cutoff or args.tenure else "from time 0, as no --tenure is named"
    print(f"Risks of {n_active:,} rows are in {args.output}. Horizons count {since}.")
    if n_late:
        warn(
            f"For {n_late:,} rows the tenure and the horizon together pass the training follow-up. "
            "DHA extrapolates there, and a Cox model's risks are too low.",
            UserWarning,
        )
    if n_active < n_rows:
        print(f"{n_rows - n_active:,} rows have ended or are yet to start, and were not scored.")


def _risks(query: Query, horizons: list[float], level: float | None) -> np.ndarray:
    """Return shape (values, n): by horizon, then any cause and each one, then risk and limits."""
    n_causes = query.source.n_causes
    causes = [None, *(range(1, n_causes + 1) if n_causes > 1 else ())]
    if level:
        values = np.array([query.risk_interval(horizons, level, cause) for cause in causes])
    else:
        parts = [-np.expm1(-query.cumulative_hazard(horizons))]
        if n_causes > 1:
            parts += list(query.expected_events(horizons, None).swapaxes(0, 1))
        values = np.array(parts)[:, None]
    return values.transpose(3, 0, 1, 2).reshape(-1, values.shape[2])


def _ids(chunk: Chunk, name: str | None, file: TableFile) -> pa.Array:
    if name is None:
        return pa.array(next(iter(chunk.values())).rows)
    return pc.utf8_trim(chunk[name].values, " ") if file.is_padded else chunk[name].values
