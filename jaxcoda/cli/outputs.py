"""Output files: checked before the work starts."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxcoda.errors import DataError
from jaxcoda.storage.writing import check_writable

SUFFIXES = {"--out": (".csv", ".tsv"), "--report": (".html", ".htm"), "--save": (".jaxcoda",)}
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
        check_writable(path)


def _same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return os.path.normcase(os.path.realpath(first)) == os.path.normcase(os.path.realpath(second))
