"""`pycox-dha report`: a saved model's validation on a file."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from pycox_dha import evaluation, load
from pycox_dha._cli.outcomes import read_cohort
from pycox_dha._cli.reading import TableFile
from pycox_dha._cli.saved_model import SavedModel
from pycox_dha._cli.writing import check_output
from pycox_dha._data.checks import listed, warn


def run(args: Namespace) -> None:
    """Write the report."""
    check_output(args.output, args.data, args.model)
    if args.output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--output {args.output} must end in .html.")
    saved = SavedModel(args)
    roles, causes = saved.roles, saved.roles.causes
    if len(causes) > 1 and not roles.cause:
        roles = replace(roles, cause=roles.event, event=None)
    roles.check()
    file = TableFile(args.data, args, [*saved.columns, *roles.columns])
    for role in ("id", "weights", "frequency"):  # which another file may well lack
        if (name := getattr(roles, role)) and not getattr(args, role) and name not in file:
            unset: dict[str, Any] = {role: None}
            roles = replace(roles, **unset)
            if role != "id":
                warn(f"Column {name!r} is missing, so every row counts the same.", UserWarning)
    cohort = read_cohort(file, roles, args, saved.columns)
    if len(cohort.roles.causes) > max(len(causes), 1):
        raise ValueError(f"The model has one cause, but the file {listed(cohort.roles.causes)}.")
    legend = [f"time in {roles.unit}"] if roles.unit else []
    legend += [f"cause {i} is {label}" for i, label in enumerate(causes, 1) if label != str(i)]
    evaluation.report(
        load(args.model),
        saved.covariates(cohort.chunk),
        cohort.outcome,
        args.output,
        times=args.horizon,
        groups=cohort.groups,
        level=args.level,
        title=f"{args.title} ({', '.join(legend)})" if legend else args.title,
    )
    print(f"The report is in {args.output}")
