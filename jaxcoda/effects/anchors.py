"""Anchoring: each fitted line keeps its residual, so that effects start from the observed shares.

The residual is a function of the parameters, so a share that does not move has no error.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float

from jaxcoda.design.compositions import locate
from jaxcoda.design.lines import find_rows
from jaxcoda.design.points import points
from jaxcoda.errors import DataError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.models import Constant, Model
from jaxcoda.special import Values


class Anchor(NamedTuple):
    """A row of a labeled table as it was fitted.

    Attributes:
        row: Its design row.
        available: The parts that it offered.
        observed: Their log shares.
        base: The weights of the residuals whose mean a part that it did not offer takes; all 0 for a new row.
    """

    row: Float[Values, "... c"]
    available: Bool[Values, "... D"]
    observed: Float[Values, "... D"]
    base: Float[Values, "... D"]

    def applied(self, model: Model) -> Model:
        """The model with the constants in its logits that make this row's fitted shares the observed ones."""
        fitted = jnp.where(self.available, model(self.row, self.available), 0)
        gaps = jnp.where(self.available, self.observed - fitted, 0)
        gaps = jnp.where(self.available, gaps - self.base @ gaps, 0) * self.base.sum()
        if model.dissimilarity is not None:  # what a nest's logits share moves the nest by lambda times as much
            link: Any = model.link
            together = np.equal.outer(link.numbers, link.numbers)
            shares = jnp.where(self.available, jnp.exp(fitted), 1e-300)
            common = jnp.log((shares * jnp.exp(gaps)) @ together / (shares @ together))
            lambdas = jnp.ones(len(link.nests)).at[link.branching].set(model.dissimilarity.value)[link.numbers]
            gaps = gaps + common * (1 / lambdas - 1)
        return model.replace(anchor=Constant(gaps))


class Anchored(eqx.Module):
    """A quantity whose row comes with its `Anchor`."""

    quantity: Any

    def __call__(self, model: Model, row: tuple[Any, Anchor]) -> Array:
        return self.quantity(row[1].applied(model), row[0])


def anchored(estimate: Estimate) -> Estimate:
    lines, sample = estimate.lines, estimate.require_sample()
    if lines is None and estimate.spec.long is None:
        raise DataError("anchored() finds a row's residuals by its label, so it needs a long table. Fit with long=.")
    if lines is not None:
        assert lines.shares is not None
        where = lines.layout.locate(zero) if (zero := lines.shares == 0).any() else ""
        if lines.long.outside and (full := lines.layout.sums(lines.shares) >= 1).any():
            where = where or f"the outside good beside {lines.layout.locate(full)}"
    else:
        zero = (sample.y == 0) & (True if sample.available is None else sample.available)
        where = locate(zero, estimate.spec.response.parts, sample.frame.index) if zero.any() else ""
    if where:
        raise DataError(
            f"No residual gives a share of 0, as for {where}. Leave out the lines of parts that were not on offer, or "
            "use the fit as it is."
        )
    return estimate.replace(anchored=True)


def anchors(estimate: Estimate, labels: pd.Index) -> Anchor:
    """Those of the rows with these labels."""
    sample, long = estimate.require_sample(), estimate.spec.long
    found = find_rows(sample.frame.index, labels)
    rows = points(estimate.spec, sample).take(np.maximum(found, 0))
    shares = sample.observed[np.maximum(found, 0)]
    available = shares > 0
    base = available / available.sum(axis=1, keepdims=True)
    if long is not None and long.outside:
        base = np.broadcast_to(np.eye(shares.shape[1])[-1], shares.shape)
    return Anchor(rows.matrix(), available, np.log(np.where(available, shares, 1)), base * (found >= 0)[:, None])
