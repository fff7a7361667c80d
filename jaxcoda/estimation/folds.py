"""Assigning rows to folds, and averaging over folds."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxcoda.design.frames import as_array
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError, check_count, in_rows


def assign_folds(
    spec: Specification, sample: Sample, folds: Any, repeats: int = 1, seed: int = 0
) -> Int[np.ndarray, "repeats n"]:
    """Each fitted row's fold number in each repeat.

    `folds` is a count, for a seeded random split that keeps clusters whole, or one label for each row of the table.
    """
    if sample.clusters is not None and len(sample.clusters) > 1:
        raise DataError("Folds can keep one kind of cluster whole. Name one column in `cluster`.")
    given, units = as_array(folds), sample.blocks
    if given.ndim == 0:
        count, rng = check_count("folds", folds, 2), np.random.default_rng(check_count("seed", seed, 0))
        if count > units.max() + 1:
            kind = "clusters" if spec.cluster else "rows" if sample.sets is None else "matched sets"
            raise DataError(f"{count} folds need as many {kind}, not {units.max() + 1}.")
        return np.stack(
            [rng.permutation(units.max() + 1)[units] % count for _ in range(check_count("repeats", repeats))]
        )
    if repeats != 1:
        raise DataError(
            "Folds that are given by label cannot be repeated. Leave `repeats` out, or give a number of folds."
        )
    if isinstance(folds, pd.Series) and folds.index.is_unique and sample.frame.index.isin(folds.index).all():
        labels = folds.loc[sample.frame.index].to_numpy()
    elif given.shape == sample.kept.shape:
        labels = given[sample.kept].repeat(sample.repeats)
    else:
        raise DataError(f"`folds` is a number, or one label for each of the table's {len(sample.kept):,} rows.")
    numbers, distinct = pd.factorize(labels)
    if (numbers < 0).any() or len(distinct) < 2:
        raise DataError("`folds` needs a label for every row, and at least two different labels.")
    home = np.empty(units.max() + 1, int)
    home[units] = numbers
    if (apart := home[units] != numbers).any():
        raise DataError(
            f"`folds` splits clusters of {(spec.cluster or spec.response.strata)[0]!r} "
            f"{in_rows(sample.frame.index[apart])}, so held-out rows would share them with the rows fitted. Give a "
            "cluster's rows one label, or give a number of folds."
        )
    return numbers[None]


def fold_average(means: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean per row and its standard error, from fold means (first axis) and fold weights, as in `cv.glmnet`."""
    mean = np.average(means, axis=0, weights=sizes)
    spread = np.average((means - mean) ** 2, axis=0, weights=sizes)
    return mean, np.sqrt(spread / (len(sizes) - 1)) if len(sizes) > 1 else np.full_like(mean, np.nan)
