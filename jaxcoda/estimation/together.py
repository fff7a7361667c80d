"""Several setups, solved in as few batches as their shapes allow."""

import collections
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxcoda.estimation.members import OwnRows, working_set
from jaxcoda.estimation.setup import Setup
from jaxcoda.optim.loop import Solution
from jaxcoda.runtime.batches import map_members
from jaxcoda.runtime.devices import lengthen


def solve_together(setups: dict[Hashable, Setup], max_steps: int, progress: bool) -> dict[Hashable, Solution]:
    """Batch those that have the same columns and whose sizes lie within a factor of four."""
    buckets = collections.defaultdict(list)
    solutions: dict[Hashable, Solution] = {}
    for key, setup in setups.items():
        (arrays, form), (parameters, model) = jax.tree.flatten(setup.rows), jax.tree.flatten(setup.template)
        shapes = (*(a.shape[:-1] for a in arrays), *(a.shape for a in parameters))
        buckets[setup.loss, form, model, shapes, (len(setup.rows.weights) - 1).bit_length() // 2].append(key)
    for (loss, *_), keys in buckets.items():
        members = [setups[key] for key in keys]
        size = max(len(setup.rows.weights) for setup in members)

        def own(numbers: np.ndarray, members: Any = members, size: int = size) -> Any:
            each = ((members[i].template, lengthen(members[i].rows, size)) for i in numbers)
            return jax.tree.map(lambda *arrays: np.stack(arrays), *each)

        work, shared = working_set(loss, members[0].template, size), (None, None, max_steps)
        leaves, form = jax.tree.flatten(
            map_members(OwnRows(loss), shared, own, len(keys), work, progress=progress, label="groups")
        )
        solutions |= {key: jax.tree.unflatten(form, [np.asarray(a[i]) for a in leaves]) for i, key in enumerate(keys)}
    return solutions
