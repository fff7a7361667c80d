"""Keeping OpenBLAS's threads off the cores that XLA needs, and the caller's threads from meeting inside pandas."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import scipy.linalg  # noqa: F401  (loads the LAPACK that XLA calls, so that the controller finds it)
from threadpoolctl import ThreadpoolController

LARGE_ORDER = 600
"""From this many columns or parameters, a factorization gains more from threads than it loses."""

_lock = threading.Lock()
_users: list[Any] = []
_P = ParamSpec("_P")
_T = TypeVar("_T")

FILTERS_LOCK = threading.RLock()
"""Held around code that enters `warnings.catch_warnings`, as pandas does even to list a table's types. That swaps the
whole process's filters, so two threads that overlap in it leave one's temporary filter in place for good."""


def one_at_a_time(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Run a function that works with pandas under `FILTERS_LOCK`."""

    @functools.wraps(function)
    def locked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with FILTERS_LOCK:
            return function(*args, **kwargs)

    return locked


@contextlib.contextmanager
def quiet_blas(order: int) -> Iterator[None]:
    """Run BLAS on one thread while matrices of this order are worked on, and then restore the caller's setting.

    After each threaded call its workers spin for a while, which slowed the XLA program that followed by up to 70%.
    """
    if order >= LARGE_ORDER:
        yield
        return
    with _lock:  # the setting is the whole process's, so the first to enter saves it and the last restores it
        _users.append(_users[0] if _users else _controller().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            limiter = _users.pop()
            if not _users:
                limiter.restore_original_limits()


@functools.cache
def _controller() -> Any:
    return ThreadpoolController().select(user_api="blas")
