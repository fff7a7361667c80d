"""The bias that many effects of few rows each leave in a nonlinear fit's scores (Hahn and Newey, 2004).

A level's effect is off by delta = -H^-1 (sum of its rows' scores). To second order a row's score g then has the mean
g' delta + g''[delta, delta] / 2, where the first term counts through the row's own part in delta.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxcoda.inference.linearization import Scores
from jaxcoda.losses import Loss
from jaxcoda.models import Model
from jaxcoda.optim.objective import Objective
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.parameters import flatten
from jaxcoda.runtime.rows import Rows


@host_jit(static_argnames="loss")
def score_bias(loss: Loss, model: Model, rows: Rows, units: Int[Array, " size"]) -> Scores:
    """Each row's mean score at the true slopes, given its level in one factor."""
    eta, exact = model.eta(rows), rows.replace(y=model.link.mean(model.fitted(rows)))
    curvature = jnp.abs(Objective.of(loss, model, rows).cell_curvature(flatten(model)))

    def scores(logits: Array, rows: Rows = rows) -> Scores:
        found = loss.slopes(rows, logits, eta.dispersion)[1]
        return Scores(found.logits, found.dispersion)

    def level_total(cells: Array) -> Array:
        return jax.ops.segment_sum(cells.T, units, len(units), mode="promise_in_bounds")[units].T

    # The fit leaves 1 - leverage of the square of each residual. Of a cell that dominates its level, too little is
    # left to restore.
    total = level_total(curvature) + 1e-150
    pulls = -scores(eta.linear).cells / total
    restored = pulls / jnp.maximum(1 - curvature / total, 0.2)

    def add_part(bias: Scores, part: Array) -> tuple[Scores, None]:
        def along(logits: Array) -> Scores:
            return jax.jvp(scores, (logits,), (jnp.broadcast_to(part[:, None], logits.shape),))[1]

        bent = jax.jvp(along, (eta.linear,), (level_total(restored * (part @ pulls)),))[1]
        return jax.tree.map(lambda a, b: a + b / 2, bias, bent), None

    # Only the Hessian's noise goes with the row's own score. The rest has mean 0, and would only add noise here.
    own, steady = (jax.jvp(lambda a, r=r: scores(a, r), (eta.linear,), (restored,))[1] for r in (rows, exact))
    bias = jax.lax.scan(add_part, jax.tree.map(jnp.subtract, own, steady), jnp.eye(len(rows.y)))[0]
    # Scores sum to 0 over the parts. What rounding leaves of that sum has no solution, and is all of an exact fit's.
    return bias._replace(cells=bias.cells - (len(rows.y) > 1) * exact.y * bias.cells.sum(axis=0))
