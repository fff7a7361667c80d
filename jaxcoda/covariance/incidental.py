"""The bias that many effects of few rows each leave in the other coefficients of a nonlinear fit.

A level's effect is off by delta = -H^-1 (sum of its rows' slopes). To second order a row's slope then has the mean
H_i delta + g'''[delta, delta] / 2, where the first term counts through the row's own part in delta (Hahn and Newey,
2004). This does not shrink with the number of levels, as the standard errors do. Least squares has none.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxcoda.covariance.linearization import Slopes
from jaxcoda.curvature.objective import Objective
from jaxcoda.host import host_jit
from jaxcoda.losses import Loss
from jaxcoda.models import Model
from jaxcoda.parameters import flatten
from jaxcoda.rows import Rows

MARGINS = (1.4, 0.6)
"""The factors on the two estimates, whose squares add. They are set by simulation with 2 to 5 rows to a level.

The first is about right for KL, but can cancel under a bounded loss with two rows. The second is then twice the bias.
"""


def bias_slopes(loss: Loss, model: Model, rows: Rows, factors: Sequence[np.ndarray]) -> list[Slopes]:
    """Two estimates of the rows' mean slopes, given their level numbers in each factor; none if they are negligible.

    A level of two rows cannot show which of them is the noisier, and the bias depends on that. So one estimate takes
    the noise of a logit to fall with its share, as for counts, and the other takes it to be the same in every row.

    In standard errors, the bias grows as the root of levels over rows per level, so a factor counts where that is 1.
    """
    many = [codes for codes in factors if (codes.max() + 1) ** 2 >= len(codes)]
    if loss.quadratic or not model.link.linear or not many:
        return []
    n, size = len(many[0]), len(rows.weights)
    codes = np.pad(many, ((0, 0), (0, size - n)))
    found = (_bias_slopes(loss, model, rows, codes, np.array(alike)) for alike in (False, True))
    return [Slopes._make(a if a is None else m * a[:, :n] for a in own) for m, own in zip(MARGINS, found, strict=True)]


@host_jit(static_argnames="loss")
def _bias_slopes(loss: Loss, model: Model, rows: Rows, factors: Array, alike: Array) -> tuple[Array, Any]:
    objective, eta = Objective.of(loss, model, rows), model.eta(rows)
    curvature, exact = jnp.abs(objective.cell_curvature(flatten(model))), rows.replace(y=jnp.exp(model.fitted(rows)))

    def slopes(logits: Array, rows: Rows = rows) -> tuple[Array, Any]:
        found = loss.slopes(rows, logits, eta.dispersion)[1]
        return found.logits, found.dispersion

    def of_factor(codes: Array) -> Any:
        def level_total(cells: Array) -> Array:
            return jax.ops.segment_sum(cells.T, codes, len(codes), mode="promise_in_bounds")[codes].T

        # The fit leaves this much of the square of each residual. Cells that dominate their level are capped.
        total = level_total(curvature) + 1e-150
        share = curvature / total
        left = jnp.where(alike, jnp.maximum(1 - 2 * share + level_total(share**2), 0.08), jnp.maximum(1 - share, 0.2))
        pulls = -slopes(eta.linear)[0] / total
        restored = pulls / left

        def add_part(total: Any, unit: Array) -> tuple[Any, None]:
            def along(logits: Array) -> Any:
                return jax.jvp(slopes, (logits,), (jnp.broadcast_to(unit[:, None], logits.shape),))[1]

            bent = jax.jvp(along, (eta.linear,), (level_total(restored * (unit @ pulls)),))[1]
            return jax.tree.map(lambda a, b: a + b / 2, total, bent), None

        # Only the Hessian's noise goes with the row's own slope. The rest has mean 0, and would only add noise here.
        own, steady = (jax.jvp(lambda a, r=r: slopes(a, r), (eta.linear,), (restored,))[1] for r in (rows, exact))
        return jax.lax.scan(add_part, jax.tree.map(jnp.subtract, own, steady), jnp.eye(len(rows.y)))[0]

    return jax.tree.map(lambda a: a.sum(axis=0), jax.lax.map(of_factor, factors))
