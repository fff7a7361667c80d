"""Which source code this process runs. The package imports this first, before any code that it traces."""

import functools
import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def _stamps() -> dict[Path, tuple[int, ...]]:
    files = {path: path.stat() for path in _PACKAGE.rglob("[_a-z]*.py")}
    return {path: (status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in files.items()}


_AT_IMPORT = _stamps()


def source_digest() -> str:
    """A hash of the package's source.

    Raises:
        OSError: If the files have changed since the import, so that they no longer say what this process runs.
    """
    digest = _digest()
    if not _AT_IMPORT or _stamps() != _AT_IMPORT:
        raise OSError("The package's files are not those that were imported.")
    return digest


@functools.cache
def _digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(_AT_IMPORT):
        digest.update(path.relative_to(_PACKAGE).as_posix().encode() + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()
