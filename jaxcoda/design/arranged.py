"""A problem's arrays as the methods read them."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcoda.design import problem as reading
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.methods import Method
from jaxcoda.optim.rows import Rows

RARE = 5


@dataclass(frozen=True, eq=False)
class Problem:
    spec: Specification
    sample: Sample
    method: Method
    rows: Rows
    maps: tuple[np.ndarray, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("spec", "sample"):
            raise AttributeError(name)
        return getattr(self.spec if hasattr(self.spec, name) else self.sample, name)

    @property
    def cluster(self):
        return self.spec.cluster[0] if self.spec.cluster else None

    @property
    def clusters(self):
        return None if self.sample.clusters is None else self.sample.clusters[0]

    @property
    def k(self) -> int:
        return self.maps[0].shape[1]

    @property
    def row_weights(self) -> np.ndarray:
        return self.sample.weights

    @functools.cached_property
    def rare_levels(self) -> dict[str, np.ndarray]:
        rare: dict[str, np.ndarray] = {}
        for label, levels, codes in self.design.cells(self.frame):
            counts = np.bincount(np.unique(self.units * len(levels) + codes) % len(levels), minlength=len(levels))
            rare |= {f"{label} = {levels[i]!r}": np.flatnonzero(codes == i) for i in np.flatnonzero(counts < RARE)}
        return rare

    def replace(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)


def prepare(*args: Any, **options: Any) -> Problem:
    read = reading.prepare(*args, **options)
    sample, size, pad = read.sample, read.x.shape[1], reading.pad
    mask = None if sample.available is None else pad(sample.available, size, True)
    rows = Rows(read.x, pad(sample.y, size, 1 / len(sample.y)), pad(sample.weights, size, 0), mask, read.dispersion)
    method = read.spec.family
    return Problem(read.spec, sample, method, method.arrange(rows, pad(np.log(sample.totals), size, 0)))
