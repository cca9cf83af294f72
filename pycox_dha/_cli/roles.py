"""What each column is for, as options give it and a model file remembers it."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from pycox_dha._cli.arguments import DAYS_IN

_FORMS = ({"duration"}, {"lower", "upper"}, {"start", "end"})
_OUTCOME = ("duration", "lower", "upper", "start", "end", "event", "cause", "entry")


@dataclass(frozen=True)
class Roles:
    """The columns that are not covariates, under the names of their options.

    Attributes
    ----------
    censored
        The labels in `event` or `cause` that mean no event. None stands for the usual ones.
    causes
        The label of each cause, in the order of the model's codes, or that of the one event.
    """

    duration: str | None = None
    lower: str | None = None
    upper: str | None = None
    start: str | None = None
    end: str | None = None
    event: str | None = None
    cause: str | None = None
    entry: str | None = None
    weights: str | None = None
    frequency: str | None = None
    id: str | None = None
    unit: str | None = None
    time_zone: str | None = None
    censored: Sequence[str] | None = None
    causes: Sequence[str] = ()

    def updated(self, args: Namespace) -> Self:
        """Return these roles under the options. Another form of outcome replaces this one whole."""
        names = [field.name for field in fields(self)]
        given = {name: value for name in names if (value := vars(args).get(name)) is not None}
        if self.unit and given.get("unit", self.unit) != self.unit:
            raise ValueError(f"The model counts time in {self.unit}. Leave out --unit.")
        is_other = any(form & set(given) and not form & set(self._named()) for form in _FORMS)
        forgotten: dict[str, Any] = dict.fromkeys(_OUTCOME if is_other else ())
        if len(self.causes) == 1 and (is_other or {"event", "censored"} & set(given)):
            forgotten["causes"] = ()
        return replace(self, **forgotten | given)

    def check(self) -> None:
        """Refuse roles that do not make one outcome."""
        named = self._named()
        if set(named) & set().union(*_FORMS) not in _FORMS:
            raise ValueError(
                "Name one outcome: --duration and --event, --lower and --upper, or --start, --end "
                "and --cutoff."
            )
        if self.duration and not (self.event or self.cause):
            raise ValueError("--duration needs --event, or --cause if there are several.")
        if self.start and self.entry:
            raise ValueError("With dates, give the entry as --observed-from: a date or a column.")
        if len(set(named.values())) < len(named):
            raise ValueError("One column is named for two roles.")

    def days_in_unit(self) -> float:
        """Return the length of the model's unit of time."""
        if self.unit is None:
            raise ValueError("To use dates, give the --unit of time in which the model was fitted.")
        return DAYS_IN[self.unit]

    @property
    def columns(self) -> list[str]:
        """The columns that have a role."""
        return list(self._named().values())

    def _named(self) -> dict[str, str]:
        roles = (*_OUTCOME, "weights", "frequency", "id")
        return {role: name for role in roles if (name := getattr(self, role)) is not None}
