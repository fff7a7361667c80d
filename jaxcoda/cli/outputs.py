"""Output files: checked before the work starts, and then written whole or not at all."""

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jaxcoda.errors import DataError

SUFFIXES = {"--out": (".csv", ".tsv"), "--report": (".html", ".htm")}
"""What each output may be called. This also keeps a slip of the hand from replacing a workbook."""


def check_outputs(outputs: Mapping[str, Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse outputs, given by option, that cannot be written or that would replace an input or each other."""
    given = {flag: path for flag, path in outputs.items() if path is not None}
    for (flag, path), source in itertools.product(given.items(), filter(None, inputs)):
        if _same(path, source):
            raise DataError(f"{flag} {path} would overwrite the input {source}. Choose another name.")
    for (flag, path), (other, second) in itertools.combinations(given.items(), 2):
        if _same(path, second):
            raise DataError(f"{flag} and {other} both name {path}. Give each its own file.")
    for flag, path in given.items():
        if path.suffix.lower() not in SUFFIXES[flag]:
            raise DataError(f"The name after {flag} must end in {' or '.join(SUFFIXES[flag])}, and {path} does not.")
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
            with _writing(path):
                with draft.open("xb") as file:
                    file.write(contents[path])
                if path.exists():
                    shutil.copymode(path, draft)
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
    return Path(os.path.realpath(path)).with_name(f".jaxcoda-{secrets.token_hex(6)}.tmp")


def _same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return os.path.normcase(os.path.realpath(first)) == os.path.normcase(os.path.realpath(second))
