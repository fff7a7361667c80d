"""Share-ratio elasticities (Dargel and Thomas-Agnan, section 8): linear functions of the matrix of elasticities."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.effects.changes import Change
from jaxcoda.effects.derivatives import choose_kind, directions, slopes
from jaxcoda.effects.rows import Request, names
from jaxcoda.effects.variables import Variable
from jaxcoda.errors import DataError
from jaxcoda.inference.intervals import Estimates


def share_ratios(request: Request, variable: Variable, direction: Any) -> pd.DataFrame:
    if not variable.compositional:
        raise DataError(
            f"{variable.name!r} is not a composition, so it has no share ratios. For its effect on the response's "
            f"ratios, use elasticity_differences({variable.name!r}, reference)."
        )
    parts, kind = request.response.parts, choose_kind(request, variable, None)
    logs, columns = directions(variable, direction, False)[1], names(variable.columns)
    x_num, x_den = np.nonzero(~np.eye(len(columns), dtype=bool))
    if direction is None:  # each ratio has its own direction, along which its logarithm grows at the rate 2
        weights = (np.eye(len(columns))[:, x_num] - np.eye(len(columns))[:, x_den]) / 2
    else:
        rates = logs[0, x_num] - logs[0, x_den]
        changed = np.abs(rates) > 1e-9 * np.abs(rates).max()
        x_num, x_den, weights = x_num[changed], x_den[changed], 1 / rates[None, changed]

    def per_ratio(values: np.ndarray) -> np.ndarray:
        return np.tensordot(values, weights, 1)

    labels = {"x_num": columns[x_num], "x_den": columns[x_den]}
    if len(parts) == 1:
        return request.table(labels, slopes(request, variable, logs, kind, then=lambda v: per_ratio(v[..., 0, :])))

    def over(den: int, nums: list[int], values: np.ndarray) -> np.ndarray:
        ratios = per_ratio(values[..., nums, :] - values[..., [den], :])
        return ratios.reshape(*ratios.shape[:-2], -1)

    blocks = [partial(over, den, [j for j in range(len(parts)) if j != den]) for den in range(len(parts))]
    by_row = dataclasses.replace(request, average=False, level=None)
    if (by_row.evaluate(Change(), (request.rows.matrix(), None)).estimate > 0).all():
        values = slopes(_shortened(request, variable), variable, logs, kind, then=blocks)
    else:  # a ratio is averaged over the rows that have both of its parts
        each = [slopes(request, variable, logs, kind, [den], then=block) for den, block in enumerate(blocks)]
        values = Estimates(*(np.concatenate(arrays, axis=-1) for arrays in zip(*each, strict=True)))
    y_den, y_num = np.nonzero(~np.eye(len(parts), dtype=bool))
    order = np.lexsort((y_den, y_num))
    labels = {"y_num": names(parts)[y_num[order], None], "y_den": names(parts)[y_den[order], None]} | labels
    return request.table(labels, Estimates(*(a.reshape(len(a), len(order), -1)[:, order] for a in values)))


def _shortened(request: Request, variable: Variable) -> Request:
    """One row in place of all, where every row gives the same: a logit in which the composition only stands alone."""
    design, rows = request.rows.design, request.rows
    moved = variable.row_map.slots.aliases(np.isin(variable.row_map.slots.names, variable.columns))
    every = variable.row_map.blocks + variable.row_map.by_part
    blocks = [block for block in every if any(moved & set(design.names.used(f)) for f, _ in block.factors)]
    alone = len(moved) == len(blocks) == len(blocks[0].factors) == 1
    if not (alone and request.average) or request.estimate.spec.family.nest_numbers is not None:
        return request
    return dataclasses.replace(request, rows=rows.take(np.zeros(1, int)))
