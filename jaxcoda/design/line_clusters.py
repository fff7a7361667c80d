"""Clusters that differ between the lines of a row: the parts themselves, or a column that varies by line."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxcoda.design.frames import as_frame, missing_cells, select
from jaxcoda.design.instruments import prepare_instrumented
from jaxcoda.design.long import Long, number_rows, pivot, wide_names
from jaxcoda.design.problem import Problem
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError
from jaxcoda.losses import KL, LogRatio


def prepare_clustered(formula: str, data: Any, **options: Any) -> Problem:
    """`prepare_instrumented`, for a `cluster` that may vary by line. Its columns are then pivoted into the sample."""
    long, cluster = options.get("long"), options.get("cluster")
    names = [cluster] if isinstance(cluster, str) else list(cluster) if isinstance(cluster, list | tuple) else []
    if not (isinstance(long, Long) and len(names) in (1, 2) and _varies(long, table := as_frame(data), names)):
        return prepare_instrumented(formula, data, **options)
    problem = prepare_instrumented(formula, data, **options | {"cluster": None})
    spec, frame = dataclasses.replace(problem.spec, line_cluster=tuple(dict.fromkeys(names))), problem.sample.frame
    unusual = spec.family.loss not in (KL(), LogRatio()) or spec.family.nests or spec.design.absorbed or problem.first
    if unusual or any(options.get(name) is not None for name in ("frequencies", "strata")):
        raise DataError(
            "Clusters that differ between a row's lines need method 'kl' or 'logratio', without nests, absorbed "
            "effects, instruments, frequencies or strata. For the first three, use Long(..., unlabeled=True) with "
            "method='logratio'."
        )
    parts = spec.response.parts[: len(spec.response.columns)]
    if own := [name for name in names if name != long.part]:
        wide = pivot(long, table, parts, own, []).loc[frame.index]
        wanted = [column for name in own for column in wide_names(name, parts) if column not in frame]
        frame = pd.concat([frame, select(wide, wanted)], axis=1)
    problem = dataclasses.replace(problem, spec=spec, sample=dataclasses.replace(problem.sample, frame=frame))
    cell_clusters(spec, problem.sample)
    return problem


def cell_clusters(spec: Specification, sample: Sample) -> list[Int[np.ndarray, " cells"]]:
    """The cluster of each cell on offer, part after part. The outside good is in a row's own, or is a cluster."""
    assert spec.long is not None
    parts, found = spec.response.parts[: len(spec.response.columns)], []
    offered = np.ones(sample.y.shape, bool) if sample.available is None else sample.available
    for name in spec.line_cluster:
        codes = np.repeat(np.arange(len(parts))[:, None], sample.n, axis=1)
        if name != spec.long.part:
            block = select(sample.frame, wide_names(name, parts))
            if (missing_cells(block) & offered[: len(parts)]).any():
                raise DataError(f"The cluster {name!r} is blank for a part on offer. Give every such part its line.")
            codes = pd.factorize(block.to_numpy(object).T.ravel())[0].reshape(codes.shape)
        if spec.long.outside:
            shared = ((codes == codes.max(axis=0)) | ~offered[:-1]).all()
            codes = np.vstack([codes, codes.max(axis=0) if shared else np.full(sample.n, codes.max() + 1)])
        found.append(np.unique(codes[offered], return_inverse=True)[1])
        if not found[-1].any():
            raise DataError(f"Column {name!r} gives a single cluster. Choose a finer grouping.")
    return found


def _varies(long: Long, table: pd.DataFrame, names: list[str]) -> bool:
    if long.part in names:
        return True
    if long.part not in table:  # it is pivoted
        return any(name not in table and name not in long.keys for name in names)
    rows, labels = number_rows(long, table)
    for _, column in select(table, names).items():
        codes, highest = pd.factorize(column)[0], np.full(len(labels), -1)
        np.maximum.at(highest, rows, codes)
        if ((codes != highest[rows]) & (codes >= 0)).any():
            return True
    return False
