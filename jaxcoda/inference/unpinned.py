"""Intervals and tests that allow for a pinned part being there after all, up to its bound (`estimation.absence`)."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcoda.estimation.absence import Absences, chance, level_counts, most_expected
from jaxcoda.estimation.outcomes import LIMIT, at_limit, without_limits
from jaxcoda.estimation.uncertainty import Mix
from jaxcoda.inference.intervals import Estimates, critical_value
from jaxcoda.models import Model
from jaxcoda.runtime.parameters import Fixed


class Unpinned(eqx.Module):
    """A model whose only parameters say how far each pinned share has gone from 0 to its bound. It is linear in them.

    Attributes:
        model: The fitted model.
        offsets: Those of `Absences`, for the row-level terms and for each absorbed factor.
        reach: What is added to a part's logit beyond those, at the bound.
        released: The parameters, laid out as the offsets; or with one row for all the levels of an absorbed factor.
    """

    model: Fixed
    offsets: Fixed
    reach: Fixed
    released: tuple[Float[np.ndarray, "L D"], ...]

    @classmethod
    def of(cls, model: Model, absences: Absences, level: float, by_row: bool) -> "Unpinned":
        """One row reads one level of an absorbed factor, so `by_row` they can all be released at once."""
        ends = np.cumsum(level_counts(model))
        listed, *absorbed = offsets = tuple(np.split(absences.offsets, ends[:-1]))
        released = (np.zeros_like(listed), *(np.zeros_like(own[:1] if by_row else own) for own in absorbed))
        return cls(Fixed(model), Fixed(offsets), Fixed(np.nan_to_num(most_expected(absences.lumps, level))), released)

    def on_basis(self, basis: Array) -> "Unpinned":
        return Unpinned(Fixed(self.model.value.on_basis(basis)), self.offsets, self.reach, self.released)

    def mean(self, row: Array, available: Bool[Array, " D"] | None) -> Float[Array, " D"]:
        model = self.model.value
        rows = model.split(row, available)

        def at_row(listed: Array | np.ndarray, *absorbed: Array | np.ndarray) -> Array:
            inside = jnp.where(model.pins.inside(rows)[:, None], listed, jnp.nan) if model.pins else listed
            return jnp.vstack([inside, *(jnp.take(a, rows.levels[i], 0, mode="clip") for i, a in enumerate(absorbed))])

        offsets = at_row(*self.offsets.value)
        released = jnp.where(jnp.isnan(offsets), 0, at_row(*self.released)).sum(axis=0)
        mean = model.mean(row, available)
        if model.pins is None:  # an outcome, which is at its lower or its upper limit
            side, effects = jnp.sign(model.fitted(rows)), at_row(offsets[:0], *model.absorbed.effects)
            opposed = jnp.any(at_limit(effects) & (effects * side < 0), axis=0)  # at both, so that nothing is known
            shift = jnp.where(opposed, LIMIT, jnp.nanmin(offsets, axis=0) + self.reach.value)
            bound = model.link.mean(without_limits(model).fitted(rows) - side * jnp.nan_to_num(shift))
            return mean + released * jnp.where(jnp.isnan(offsets).all(axis=0), 0, bound - mean)
        bound = jax.nn.sigmoid(model.unpinned(rows) + jnp.nansum(offsets, axis=0) + self.reach.value)
        gained = released * (bound if available is None else jnp.where(available, bound, 0))
        return mean * (1 - gained.sum()) + gained


def widened(values: Estimates, fall: np.ndarray, rise: np.ndarray, shares: bool) -> Estimates:
    """Each side's reach and the most that one absent share can move it add in squares (Zou and Donner 2008).

    The evidence against several absent shares adds up, so they cannot all lie at their bounds: the worst one counts.
    """
    estimate = values.estimate
    low = np.where(fall < 0, estimate - np.hypot(estimate - values.conf_low, fall), values.conf_low)
    high = np.where(rise > 0, estimate + np.hypot(values.conf_high - estimate, rise), values.conf_high)
    return values._replace(conf_low=low.clip(0) if shares else low, conf_high=high.clip(max=1) if shares else high)


def p_value_of_widened(values: Estimates, level: float) -> np.ndarray:
    """That of the level at which the interval would reach 0. The part that `widened` added grows as t squared."""
    t, size = critical_value(level, values.df), np.abs(values.estimate)
    reach = np.where(values.estimate < 0, values.conf_high - values.estimate, values.estimate - values.conf_low)
    variance = np.minimum(values.std_error, reach / t) ** 2
    added = np.sqrt(np.maximum(reach**2 - t**2 * variance, 0)) / t**2
    return values._replace(std_error=np.sqrt((variance + np.hypot(variance, 2 * added * size)) / 2)).p_value()[1]


class Limit(NamedTuple):
    """How an infinite coefficient is bounded: it is its stand-in + `shift` + `slope` x the log of the lumps due."""

    shift: np.ndarray
    slope: np.ndarray
    lumps: np.ndarray

    @classmethod
    def of(cls, model: Model, absences: Absences, combinations: Float[np.ndarray, "q c"]) -> "Limit":
        """That of the combinations of row-level coefficients for which `absences` were found."""
        assert model.pins is not None
        through = combinations @ model.pins.indicators.value[0].T
        offsets = absences.offsets[: through.shape[1]]
        return cls(through @ np.nan_to_num(offsets), through @ ~np.isnan(offsets), absences.compared)

    def mixed(self, mix: Mix, limits: np.ndarray) -> "Limit":
        """That of log-ratios of the parts, whose own `limits` these are."""
        unbounded = np.abs(mix(np.where(np.isnan(self.lumps) & np.isinf(limits), np.sign(limits), 0))) > 1e-9
        with np.errstate(divide="ignore", invalid="ignore"):
            lumps = (mix(self.slope) / mix(np.nan_to_num(self.slope / np.sqrt(self.lumps)))) ** 2
        return Limit(mix(self.shift), mix(self.slope), np.where(unbounded, np.nan, lumps))

    @np.errstate(divide="ignore", invalid="ignore")
    def apply(self, values: Estimates, stand_ins: np.ndarray, level: float) -> tuple[Estimates, np.ndarray]:
        """`values` with an interval for each infinite estimate that has a bound; and all their p-values."""
        estimate, at_one = values.estimate, stand_ins + self.shift
        bounded = np.isinf(estimate) & ~np.isnan(self.lumps)
        bound = at_one + self.slope * most_expected(self.lumps, level)
        low = np.where(bounded, np.minimum(estimate, bound), values.conf_low)
        high = np.where(bounded, np.maximum(estimate, bound), values.conf_high)
        p_value = np.where(bounded, chance(-at_one / self.slope, self.lumps), values.p_value()[1])
        return values._replace(conf_low=low, conf_high=high), p_value
