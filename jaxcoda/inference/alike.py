"""Small groups that share one plain design, solved and given their errors as whole arrays, with no loop over them."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcoda.design.factors import Categorical
from jaxcoda.design.problem import Problem
from jaxcoda.design.specification import Specification
from jaxcoda.estimation.covariance import Covariance
from jaxcoda.estimation.members import OwnRows, plain_rows, working_set
from jaxcoda.estimation.uncertainty import Uncertainty
from jaxcoda.estimation.warnings import rests_on_few
from jaxcoda.estimation.whitening import whiten
from jaxcoda.inference import coefficients
from jaxcoda.inference.by_column import MOST_UNITS, default_stack
from jaxcoda.inference.formed import Formed
from jaxcoda.inference.hessians import linearize_batch
from jaxcoda.inference.robust import Robust
from jaxcoda.models import Model, template
from jaxcoda.optim.objective import MANY_PARTS
from jaxcoda.runtime.batches import map_members
from jaxcoda.runtime.parameters import flatten, unflatten
from jaxcoda.runtime.rows import Rows
from jaxcoda.runtime.threads import one_at_a_time


@dataclass(frozen=True, eq=False)
class Alike:
    """Solved groups. It has what the coefficient tables read of an `Estimate`, with a leading axis for the groups.

    Attributes:
        spec: The model.
        groups: The groups' numbers.
        template: The model at zero.
        vectors: Each group's whitened parameters.
        rows: Each group's whitened rows.
        to_raw: Each group's map to the raw columns' coefficients.
    """

    spec: Specification
    groups: Int[np.ndarray, " B"]
    template: Model
    vectors: Float[np.ndarray, "B P"]
    rows: Rows
    to_raw: Float[np.ndarray, "B c k"]
    limits = None
    withheld = ()
    uncertainty = Uncertainty()

    @property
    def model(self) -> Model:
        return self._restored(self.vectors)

    @functools.cached_property
    def covariance(self) -> Covariance:
        linear = linearize_batch(self.spec.family.loss, self.template, self.vectors, self.rows).rescaled()
        df = np.count_nonzero(self.rows.weights, axis=1, keepdims=True) - self.to_raw.shape[-1]
        stack = default_stack(linear, Robust(linear, None), df)
        return Formed.of([stack], lambda vectors: flatten(self._restored(vectors), 1), df)

    def tidy(self, **options: Any) -> pd.DataFrame:
        """The groups' tables, one after another."""
        estimate: Any = self
        return coefficients.tidy(estimate, **options)

    def _restored(self, vectors: np.ndarray) -> Model:
        model = unflatten(self.template, vectors)
        return model.replace(dense=model.dense.replace(coef=self.to_raw @ model.dense.coef), dispersion=None)


@one_at_a_time
def is_shared(problem: Problem) -> bool:
    """Whether any of the rows would have given the same design by themselves, and it has only row-level terms."""
    spec, loss = problem.spec, problem.spec.family.loss
    learned = any(isinstance(factor, Categorical) or factor.state for factor in spec.design.factors.values())
    plain = (
        loss.smooth
        and not (loss.reads_totals or spec.family.outcome)
        and (loss.precision_formula or "1").strip() == "1"
    )
    numbers = all(
        kind.kind in "iuf" for name, kind in problem.sample.frame.dtypes.items() if name in spec.design.names.needed()
    )
    return (
        plain
        and numbers
        and not (learned or spec.design.absorbed or spec.response.one_hot)
        and len(problem.sample.y) < MANY_PARTS
    )


def solve_alike(problem: Problem, members: dict[int, np.ndarray], max_steps: int, progress: bool) -> list[Alike]:
    """Solve groups, given by number with the positions of their rows. One that fails or needs a warning is left out."""
    design, sample, family = problem.spec.design, problem.sample, problem.spec.family
    basis, found = design.basis(design.spans[0]), []
    labels = np.array([number for number, rows in members.items() if basis.shape[1] < len(rows) <= MOST_UNITS], int)
    sizes = np.array([len(members[number]) for number in labels.tolist()], int)
    octaves = np.frexp(sizes - 1)[1]
    for bucket in octaves == np.unique(octaves)[:, None]:
        real = np.arange(-(-sizes[bucket].max() // 4) * 4) < sizes[bucket, None]
        positions = np.zeros(real.shape, int)
        positions[real] = np.concatenate([members[number] for number in labels[bucket].tolist()])
        positions = np.where(real, positions, positions[:, :1])
        x, y = (np.ascontiguousarray(a[:, positions].swapaxes(0, 1)) for a in (problem.x, sample.y))
        weights = sample.weights[positions] * real
        weights /= weights.sum(axis=1, keepdims=True)
        whitening = whiten(x, weights, basis, 0 in design.terms.get("Intercept", ()) and x[0, 0, 0] == 1)
        rows = plain_rows(family.loss, x[:, : basis.shape[1]], y, weights, None)
        rows = rows.replace(dispersion=None if rows.dispersion is None else np.ones_like(x[:, :1]))
        model = template(family.loss, family.link, rows)

        def own(numbers: np.ndarray, rows: Rows = rows) -> tuple[None, Rows]:
            return None, _chosen(rows, numbers)

        work, shared = working_set(family.loss, model, real.shape[1]), (model, None, max_steps)
        ends = map_members(OwnRows(family.loss), shared, own, len(x), work, progress=progress, label="groups")
        to_raw = whitening.to_raw
        largest = np.abs(to_raw).max(axis=-1, keepdims=True)  # 0 for a column that is constant in a group
        shares = (to_raw / np.where(largest > 0, largest, 1) @ rows.x) ** 2 * weights[:, None]
        kept = np.flatnonzero(ends.converged & ~whitening.collinear & ~rests_on_few(shares)[1].any(axis=1))
        if len(y[0]) > 1:  # every group gets the same reference part
            model = model.replace(dense=model.dense.with_reference(np.argmax(sample.y @ sample.weights)))
        vectors = flatten((model.dense.from_full(ends.model.dense.full), ends.model.dispersion), 1)[kept]
        if len(kept):
            groups = labels[bucket][kept]
            found.append(Alike(problem.spec, groups, model, vectors, _chosen(rows, kept), to_raw[kept]))
    return found


def _chosen(rows: Rows, numbers: np.ndarray) -> Rows:
    return jax.tree.map(lambda a: a[numbers], rows)
