"""A folder of entries that is private to the user and bounded in size. An entry is code, so nothing else is read."""

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

import platformdirs

MAX_BYTES = 256_000_000
"""Past this size, the entries that were used longest ago are deleted."""

_SUFFIX = ".program"


def private_folder() -> Path | None:
    """The folder, unless the user has turned it off or others can reach it."""
    if os.environ.get("JAXCODA_NO_CACHE"):
        return None
    folder = Path(os.environ.get("JAXCODA_CACHE_DIR") or platformdirs.user_cache_path("jaxcoda", False)) / "programs"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder if _is_private(folder.lstat()) else None


def read(folder: Path, key: str) -> bytes:
    """What was written under `key`.

    Raises:
        OSError: If there is no such entry, or it is damaged, or another user could have written it.
    """
    with open(path := folder / (key + _SUFFIX), "rb") as file:
        private, checksum, content = _is_private(os.fstat(file.fileno())), file.read(32), file.read()
    if not private or checksum != _checksum(key, content):
        path.unlink()
        raise OSError(f"{path} was not sound.")
    with contextlib.suppress(OSError):  # a read-only disk still serves
        os.utime(path)
    return content


def write(folder: Path, key: str, content: bytes) -> None:
    """Put an entry in place whole or not at all, and make room for it."""
    if len(content) > MAX_BYTES:
        return
    _trim(folder, MAX_BYTES - len(content))
    descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(_checksum(key, content) + content)
        os.replace(draft, folder / (key + _SUFFIX))
    finally:
        Path(draft).unlink(missing_ok=True)


def _trim(folder: Path, room: int) -> None:
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            if entry.name.endswith(_SUFFIX):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            Path(path).unlink(missing_ok=True)


def _is_private(status: os.stat_result) -> bool:
    """Windows has no such bits, and keeps a user's cache folder private itself."""
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o077)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
