"""The options of each command. Nothing slow is imported, so help and mistakes are quick."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

EMBEDDED = "embedded"
PYCOX_SETS = (
    "support", "metabric", "gbsg", "flchain", "nwtco", "rr_nl_nhp", "sac3", "sac_admin5", "kkbox",
    "kkbox_v1",
)  # fmt: skip
MODELS = ("dha", "cox", "harmonic-dha", "harmonic-cox", "deepsurv", "harmonic-deepsurv")
DAYS_IN = {"days": 1, "weeks": 7, "months": 365.25 / 12, "years": 365.25}
_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}
_COLUMNS: dict[str, Any] = _SEVERAL | {"default": [], "metavar": "COLUMN"}
_CATEGORIES = dict[str, Any](_COLUMNS, help="read these as levels, even if they hold numbers")
_ROLES = {
    "duration": "the time to the event or to censoring",
    "event": "1, true or yes for an event, and 0, false or no for none",
    "lower": "the last visit without the event",
    "upper": "the first visit with it; empty or inf if there is none yet",
    "start": "the date from which time counts",
    "end": "the date of the event; empty while active",
    "cause": "which of several competing events it was, as text or codes",
    "entry": "the time at which the row came under observation",
    "weights": "sampling weights",
    "frequency": "how many people the row stands for",
    "id": "the subject",
}


def parse(argv: Sequence[str]) -> Namespace:
    """Return the options, with the name of the module that runs them in `command`."""
    if not argv:
        return Namespace(command="demo")
    commands = {"fit": _fit, "predict": _predict, "report": _report}
    named = argv[0] in commands
    parser = ArgumentParser(prog=f"pycox-dha {argv[0]}" if named else "pycox-dha")
    add_options = commands[argv[0]] if named else _compare
    parser.description = add_options.__doc__
    parser.set_defaults(command=argv[0] if named else "compare")
    add_options(parser)
    _notation(parser)
    args = parser.parse_args(argv[named:])
    if not named and args.folds is not None and args.folds < 2:
        parser.error("--folds must be at least 2.")
    return args


def _fit(parser: ArgumentParser) -> None:
    """Fit a model to a file, and save it with the roles of its columns.

    The outcome is --duration and --event, --lower and --upper, or --start, --end and --cutoff.
    """
    parser.add_argument("data", type=Path, help="a CSV or Parquet file")
    parser.add_argument("--output", type=Path, required=True, help="the model file to write")
    parser.add_argument("--model", choices=MODELS, default="dha", help="default: dha")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    _outcome(parser)
    add = parser.add_argument_group("covariates, by default all other columns").add_argument
    add("--columns", **_COLUMNS, help="use only these")
    add("--drop", **_COLUMNS, help="leave these out")
    add("--categories", **_CATEGORIES)
    add("--keep", **_COLUMNS, help="use these, though they look like ids or like the outcome")


def _predict(parser: ArgumentParser) -> None:
    """Write each row's id and its risks at the horizons, given its tenure so far."""
    _saved_model(parser, "the CSV or Parquet file to write")
    add = parser.add_argument
    add("--horizon", **_SEVERAL, type=_time, required=True, help="how far ahead, such as 30 90")
    add("--intervals", action="store_true", help="add each risk's lower and upper limit")
    add("--level", type=float, help="the confidence of the intervals; default: 0.95")
    tenure = parser.add_mutually_exclusive_group().add_argument
    tenure("--as-of", "--cutoff", dest="cutoff", metavar="DATE", help="the day of the forecast")
    tenure("--tenure", metavar="COLUMN", help="the time already survived")
    add(
        "--last-contact",
        action="store_true",
        help="an --end with no event is the last contact, and that row's risks count from there",
    )
    _roles(parser, "id", "start", "end", "event", "cause")


def _report(parser: ArgumentParser) -> None:
    """Write the validation report of a saved model on held-out rows."""
    _saved_model(parser, "the HTML file to write")
    add = parser.add_argument
    add("--horizon", **_SEVERAL, type=_time, help="default: near the quartiles of the events")
    add("--level", type=float, default=0.95, help="the confidence of the intervals; default: 0.95")
    add("--title", default="Validation report")
    _outcome(parser)


def _compare(parser: ArgumentParser) -> None:
    """Fit survival models on a data set and print their held-out scores.

    With no arguments at all, show DHA beside Cox on a lung cancer trial. To put a model to work,
    see `pycox-dha fit --help`, `pycox-dha predict --help` and `pycox-dha report --help`.
    """
    add, models = parser.add_argument, (*MODELS, "forest")
    add(
        "--dataset",
        default=EMBEDDED,
        help=f"'{EMBEDDED}' (the default: scikit-survival's FLCHAIN, with no download), one of "
        f"pycox's sets ({', '.join(PYCOX_SETS)}), or the path of a CSV or Parquet file",
    )
    add(
        "--models",
        nargs="+",
        choices=models,
        default=["dha", "cox"],
        metavar="MODEL",
        help=f"any of {', '.join(models)} (default: dha cox)",
    )
    add("--output", type=Path, help="a folder to write tables and figures to")
    add(
        "--folds",
        type=int,
        help="cross-validate, testing each model against the first (default: hold out a fifth)",
    )
    add("--seed", type=int, default=0, help="seeds the splits and the models")
    add = parser.add_argument_group("columns of a file; all others are covariates").add_argument
    add("--duration", default="duration", help="default: duration")
    add("--event", default="event", help="1 or 0 for censored; default: event")
    add("--id", help="the subject, whose rows are never split")
    add("--categories", **_CATEGORIES)


def _saved_model(parser: ArgumentParser, output: str) -> None:
    parser.add_argument("model", type=Path, help="a file from `fit` or `pycox_dha.save`")
    parser.add_argument("data", type=Path, help="a CSV or Parquet file")
    parser.add_argument("--output", type=Path, required=True, help=output)
    parser.add_argument("--columns", **_COLUMNS, help="in order, for a model fitted to an array")


def _outcome(parser: ArgumentParser) -> None:
    add = _roles(parser, *_ROLES)
    add("--cutoff", "--as-of", metavar="DATE", help="the last day that the file covers")
    add("--observed-from", metavar="DATE", help="the file omits those who left before this day")


def _roles(parser: ArgumentParser, *roles: str) -> Any:
    add = parser.add_argument_group("roles of columns, which the model file remembers").add_argument
    for role in roles:
        add(f"--{role}", metavar="COLUMN", help=_ROLES[role])
    add("--censored", **_SEVERAL, metavar="LABEL", help="the events or causes that mean none")
    add = parser.add_argument_group("dates; a DATE is like 2024-12-31, or a column").add_argument
    add("--unit", choices=DAYS_IN, help="the model's unit of time; default for dates: days")
    add("--time-zone", metavar="ZONE", help="whose calendar counts, such as Europe/Berlin")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y, if the file leaves it open")
    return add


def _notation(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("notation of a CSV file").add_argument
    add("--separator", type=_mark, help="such as ';' or '\\t'; default: that of the column names")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ','")
    add("--thousands", type=_mark, help="the mark between thousands; default: none")
    add("--encoding", type=_encoding, help="such as cp1252; default: UTF-8")


def _time(text: str) -> float:
    if "," in text:
        raise ArgumentTypeError(f"write {text} with spaces between times, and no commas")
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"{text} must be a finite time, of at least 0")
    return float(text)


def _mark(text: str) -> str:
    if len(mark := text.replace("\\t", "\t")) != 1:
        raise ArgumentTypeError(f"{text!r} must be one character")
    return mark


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except LookupError as error:
        raise ArgumentTypeError(str(error)) from error
    return text
