"""Writing files whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxcoda.errors import DataError


def check_writable(path: Path) -> None:
    with _writing(path):
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise DataError(f"Cannot write {path}: it is read-only, or is not a file.")
        trial = _beside(path)
        trial.touch(exist_ok=False)
        trial.unlink()


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write every file under a temporary name, and only then give each its own."""
    drafts = {path: _beside(path) for path in contents}
    try:
        for path, draft in drafts.items():
            with _writing(path), draft.open("xb") as file:
                if path.exists():
                    shutil.copymode(path, draft)
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            with _writing(path):
                draft.replace(os.path.realpath(path))
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "its folder does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise DataError(f"Cannot write {path}: {reason}.") from None


def _beside(path: Path) -> Path:
    return Path(os.path.realpath(path)).parent / f".jaxcoda-{secrets.token_hex(6)}.tmp"
