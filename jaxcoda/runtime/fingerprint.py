"""Naming a program by all that decides its machine code, in a way that holds from one process to the next."""

import copyreg
import dataclasses
import functools
import hashlib
import importlib
import io
import itertools
import operator
import os
import pickle
import platform
import re
import sys
from types import MethodType
from typing import Any

import jax

from jaxcoda.runtime.internals import xla_options
from jaxcoda.runtime.sources import source_digest

_LIBRARIES = ("jax", "jaxlib", "equinox", "optax", "numpy", "scipy")
_VERSIONED = {"jaxcoda", *_LIBRARIES, "builtins", "collections", "copyreg", "functools", "_operator"}
"""The packages whose code a fingerprint covers."""


def fingerprint(form: object) -> str:
    """A hash of `form`, and of the code, the settings and the machine that would compile it. See `pickled`."""
    versions = [sys.version, *(importlib.import_module(name).__version__ for name in _LIBRARIES)]
    settings = (sorted(jax.config.values.items()), os.environ.get("XLA_FLAGS"), xla_options())
    devices = [(device, device.device_kind, device.client.platform_version) for device in jax.devices()]
    context = (source_digest(), versions, settings, devices, _processor(), cores())
    return hashlib.sha256(repr(context).encode() + pickled(form)).hexdigest()


def pickled(value: object) -> bytes:
    """A pickle that depends on values alone, and not on which of them are the same object.

    Raises:
        pickle.PicklingError: If it would hold a closure, or a class or function whose code no fingerprint covers.
    """
    pickler = _Pickler(file := io.BytesIO(), protocol=5)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()


def cores() -> int:
    """How many cores this process may use. XLA splits loops among that many."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, jax.Device):
            return _device, (obj.platform, obj.id)
        if hasattr(obj, "__qualname__") and not isinstance(obj, MethodType):
            return _by_name(obj)
        _check(type(obj).__module__)
        if dataclasses.is_dataclass(obj):  # by its state, since a `__reduce__` of its own could hide a function
            return copyreg.__newobj__, (type(obj),), object.__getstate__(obj)  # type: ignore[attr-defined]
        return NotImplemented


def _by_name(obj: Any) -> Any:
    """How to find a class or a function again. Pickle checks that a name leads to this very object."""
    _check(obj.__module__)
    if isinstance(obj, type):
        return NotImplemented
    found = operator.attrgetter(obj.__qualname__)(sys.modules[obj.__module__]) if "<" not in obj.__qualname__ else None
    return (getattr, (found, "__wrapped__")) if getattr(found, "__wrapped__", None) is obj else obj.__qualname__


def _check(module: str) -> None:
    if module.partition(".")[0] not in _VERSIONED:
        raise pickle.PicklingError(f"No fingerprint covers the code of {module}.")


def _device(kind: str, number: int) -> jax.Device:
    return next(device for device in jax.devices(kind) if device.id == number)


@functools.cache
def _processor() -> list[str]:
    """The model and its instructions, or else the name of this one machine."""
    try:
        with open("/proc/cpuinfo") as file:
            first = "".join(itertools.takewhile(str.strip, file))
    except OSError:
        first = ""
    lines = re.findall(r"(?im)^(?:model|cpu family|cpu implementer|cpu part|flags|features).*", first)
    return [platform.machine(), *platform.libc_ver(), *(lines or [platform.node(), platform.processor()])]
