"""The container: a zip of one JSON description and named NumPy arrays."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxcoda.errors import DataError

FORMAT = 1
MAX_BYTES = 1_000_000_000
_DESCRIPTION = "fit.json"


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
        if (size := sum(member.file_size for member in archive.infolist())) > max_bytes:
            raise DataError(
                f"It unpacks to {size:,} bytes, and the limit is {max_bytes:,}. If you trust it, open it in Python "
                f"with jc.load(path, max_bytes={size})."
            )

        def read(name: str) -> bytes:
            # Only these two methods stop at the size that a member declares.
            if (member := archive.getinfo(name)).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name} has an unknown compression")
            with archive.open(member) as file:
                return file.read(member.file_size + 1)

        form = json.loads(read(_DESCRIPTION))
        if form["format"] > FORMAT:
            raise DataError(
                f"It is in format {form['format']}, and this release reads format {FORMAT}. Upgrade jaxcoda."
            )
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        arrays = {name[:-4]: np.lib.format.read_array(io.BytesIO(read(name)), allow_pickle=False) for name in names}
    for array in arrays.values():
        array.flags.writeable = False
    return form, arrays
