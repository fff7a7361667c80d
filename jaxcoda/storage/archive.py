"""The container: a zip of one JSON description and named NumPy arrays."""

import io
import json
import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxcoda.errors import DataError
from jaxcoda.storage.schema import check_types

FORMAT = 2
MAX_BYTES = 1_000_000_000
_DESCRIPTION = "fit.json"
_VALUE_BYTES = 64
"""About what Python takes for each value of the description."""


def pack(form: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> bytes:
    """The file's bytes. Members carry no date, so the same fit gives the same file."""
    text = json.dumps({"format": FORMAT, **form}, indent=1, allow_nan=False)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DESCRIPTION), text, zipfile.ZIP_DEFLATED)
        for name, array in arrays.items():
            np.save(member := io.BytesIO(), array, allow_pickle=False)
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getbuffer(), zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def unpack(path: Path, max_bytes: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The description, and the arrays, which cannot be written to."""
    with zipfile.ZipFile(path) as archive:
        _check_size(size := sum(member.file_size for member in archive.infolist()), max_bytes)
        text = _read(archive, archive.getinfo(_DESCRIPTION))
        _check_size(size + _VALUE_BYTES * sum(map(text.count, (b",", b"[", b"{"))), max_bytes)
        form = json.loads(text)
        if form["format"] > FORMAT:
            raise DataError(
                f"It is in format {form['format']}, and this release reads up to format {FORMAT}. Upgrade jaxcoda."
            )
        check_types(form)
        arrays = {}
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                array = np.lib.format.read_array(io.BytesIO(_read(archive, member)), allow_pickle=False)
                if array.dtype.kind not in "biufmM" or math.prod(filter(None, array.shape)) > size:
                    raise ValueError(f"{member.filename} is {array.dtype} of shape {array.shape}")
                array.flags.writeable = False
                arrays[member.filename.removesuffix(".npy")] = array
    return form, arrays


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise DataError(
            f"It unpacks to at least {size:,} bytes, and the limit is {max_bytes:,}. If you trust it, open it in "
            "Python with a higher limit: jc.load(path, max_bytes=...)."
        )


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    # Only these two methods stop at the size that a member declares.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} has an unknown compression")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)
