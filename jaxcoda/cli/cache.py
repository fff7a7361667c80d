"""Reusing compiled programs between runs.

JAX writes its cache in place, never repairs an entry, and does not always check one before it runs it. So each run gets
a cache folder of its own, which is filled from, and emptied into, a store whose names carry a checksum.
"""

import contextlib
import hashlib
import os
import platform
import re
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import platformdirs

MAX_BYTES = 32_000_000
_SETTINGS = {
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
    "TF_CPP_MIN_LOG_LEVEL": "3",  # on some Intel processors XLA logs a false error at each load (jax issue 38445)
}


@contextlib.contextmanager
def reused_programs() -> Iterator[None]:
    """Use the store, unless JAX is set up already. Whatever goes wrong with it costs only time."""
    declined = os.environ.get("JAXCODA_NO_CACHE") or "JAX_COMPILATION_CACHE_DIR" in os.environ or "jax" in sys.modules
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, RuntimeError):
            if not declined and (store := _private_store()):
                run = Path(stack.enter_context(tempfile.TemporaryDirectory("-jaxcoda", ignore_cleanup_errors=True)))
                stack.callback(_keep, run, store, _fill(run, store))
                os.environ.update({**_SETTINGS, **os.environ, "JAX_COMPILATION_CACHE_DIR": str(run)})
        yield


def _private_store() -> Path | None:
    """The folder for this kind of processor, if only this user can reach it."""
    try:
        lines = re.findall(r"(?im)^(?:model|cpu part|flags|features).*", Path("/proc/cpuinfo").read_text())
    except OSError:
        lines = []
    processor = [platform.machine(), *(sorted(set(lines)) or [platform.node(), platform.processor()])]
    store = platformdirs.user_cache_path("jaxcoda", False) / hashlib.sha256(repr(processor).encode()).hexdigest()[:16]
    store.mkdir(0o700, parents=True, exist_ok=True)
    status = store.lstat()
    return store if sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o077) else None


def _fill(run: Path, store: Path) -> set[str]:
    """Copy the newest sound entries up to `MAX_BYTES`, and delete the others."""
    size = 0
    for entry in sorted(store.iterdir(), key=os.path.getmtime, reverse=True):
        size += len(content := entry.read_bytes())
        if size <= MAX_BYTES and entry.suffix == _checksum(content):
            (run / entry.stem).write_bytes(content)
        else:
            entry.unlink()
    return set(os.listdir(run))


def _keep(run: Path, store: Path, known: set[str]) -> None:
    with contextlib.suppress(OSError):
        for name in set(os.listdir(run)) - known:
            content = (run / name).read_bytes()
            (store / f"{name}{_checksum(content)}").write_bytes(content)


def _checksum(content: bytes) -> str:
    return f".{zlib.crc32(content):08x}"
