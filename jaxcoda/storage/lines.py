"""The `Lines` of an unlabeled fit in a file. Where the fit is the scalar model itself, that is not written twice."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxcoda.design.frames import select
from jaxcoda.design.lines import Lines
from jaxcoda.design.long import Long
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.storage.parameters import Arrays, checked
from jaxcoda.storage.plain import Plain
from jaxcoda.storage.sample import read_sample, write_sample
from jaxcoda.storage.specification import read_specification, write_specification


def write_lines(lines: Lines, fitted: Specification, data: bool) -> tuple[dict[str, Any], Arrays]:
    """Of the table's columns, only those that the model reads are kept."""
    long, sample, arrays = lines.long, lines.sample if data else None, Arrays()
    form: dict[str, Any] = {"formula": lines.formula, "response": lines.response, "nests": lines.nests}
    form |= {"row": long.keys, "part": long.part, "outside": bool(long.outside), "specification": None, "rows": None}
    if fitted.response.compositional:
        form["specification"], arrays = write_specification(lines.spec, data=sample is not None)
        if sample is not None:
            frame = select(sample.frame, [*lines.spec.taken, *lines.spec.design.names.needed()])
            form["rows"] = write_sample(dataclasses.replace(sample, frame=frame), plain := Plain(arrays))
            arrays = plain.arrays
    arrays |= {} if sample is None or lines.shares is None else {"shares": lines.shares}
    return form, {f"lines/{name}": array for name, array in arrays.items()}


def read_lines(
    form: dict[str, Any], arrays: Mapping[str, np.ndarray], spec: Specification, sample: Sample | None
) -> Lines:
    own = {name.removeprefix("lines/"): array for name, array in arrays.items() if name.startswith("lines/")}
    if form["specification"] is not None:
        spec = read_specification(form["specification"], own)
        sample = form["rows"] and read_sample(form["rows"], Plain(own), spec)
    long = Long(form["row"], form["part"], outside=form["outside"], unlabeled=True)
    shares = None if sample is None else checked(own, "shares", (sample.n,))
    return Lines(form["formula"], long, form["response"], form["nests"], spec, sample, shares)
