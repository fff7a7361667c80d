"""Which source code this process runs. The package imports this first, before any code that it traces."""

import functools
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


def _stamps(paths: Iterable[str]) -> dict[str, tuple[int, int, int]]:
    return {path: ((status := os.stat(path)).st_size, status.st_mtime_ns, status.st_ctime_ns) for path in paths}


_AT_IMPORT = _stamps(
    os.path.join(folder, name)
    for folder, _, names in os.walk(_PACKAGE)
    for name in names
    if name.endswith(".py") and name[:-3].isidentifier()  # an editor's lock file is a link to nowhere
)


def source_digest() -> str:
    """A hash of the package's source.

    Raises:
        OSError: If the files have changed since the import, so that they no longer say what this process runs.
    """
    digest = _digest()
    if not _AT_IMPORT or _stamps(_AT_IMPORT) != _AT_IMPORT:
        raise OSError("The package's files are not those that were imported.")
    return digest


@functools.cache
def _digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(_AT_IMPORT):
        digest.update(os.fsencode(path.removeprefix(_PACKAGE)) + b"\0" + Path(path).read_bytes() + b"\0")
    return digest.hexdigest()
