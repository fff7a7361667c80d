"""The two errors a user can meet, and the phrases that their messages share."""

import contextlib
import contextvars
import difflib
import sys
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Any

_notices: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notices", default=None)


class DataError(ValueError):
    """The input cannot be used as given. The message names the column, the first rows and the remedy."""


class ConvergenceError(RuntimeError):
    """A fit stopped short of its tolerance. `fit` holds the last iterate."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


def listing(items: Iterable[Any], limit: int = 5) -> str:
    """The first few items, and a count of the rest.

    >>> listing(range(7))
    '0, 1, 2, 3, 4 and 2 more'
    """
    items = list(items)
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def in_rows(labels: Sequence[Any] | Any) -> str:
    """'in row 3' or 'in rows 3, 7'."""
    return f"in row{'s' if len(labels) > 1 else ''} {listing(labels)}"


def unknown(what: str, name: Any, known: Iterable[Any]) -> DataError:
    """The error for a name that is not among `known`, with the nearest one.

    >>> print(unknown("method", "kll", ["kl", "js"]))
    Unknown method 'kll'. Did you mean 'kl'? Choose from: kl, js.
    """
    names = [str(item) for item in known]
    folded = {item.strip().casefold(): item for item in names}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1, cutoff=0.5)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    return DataError(f"Unknown {what} {name!r}.{hint} Choose from: {listing(names, 15) or '(none)'}.")


def check_flag(name: str, value: object) -> None:
    if not (isinstance(value, Hashable) and value in (True, False)):
        raise DataError(f"`{name}` is True or False, not {value!r}.")


def check_count(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "shape", ()) != () or value < least:
        raise DataError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_level(level: Any) -> float:
    """A confidence level, if it is one."""
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise DataError(f"`level` is a fraction between 0 and 1, such as 0.95; not {level!r}.")
    return float(level)


@contextlib.contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Gather what `warn` is told in this thread, in place of issuing it. The process's warning filters stay alone."""
    notices: list[str] = []
    token = _notices.set(notices)
    try:
        yield notices
    finally:
        _notices.reset(token)


@contextlib.contextmanager
def kept_notices() -> Iterator[list[str]]:
    """Gather them, and issue them too when the block ends."""
    try:
        with collect_notices() as notices:
            yield notices
    finally:
        for notice in notices:
            warn(notice)


def warn(message: str) -> None:
    """Issue a `UserWarning` that points at the caller's own line, unless notices are being collected."""
    if (notices := _notices.get()) is not None:
        notices.append(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("jaxcoda", "contextlib", "functools"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
