"""What a loss must say about itself, and what it may."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.losses.expansion import Cells, Expansion
from jaxcoda.models import Constant, Dense, Eta, Link, Model
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import MaybeNone, softmax

MAX_LOG_PRECISION = float(np.log(1e9))
"""A precision beyond this counts as unbounded."""

DRAWS = 2000
"""How many new rows are simulated for a quantile that has no closed form."""

SHORTCUTS = (
    *("fused", "expand", "smooth", "bounded", "quadratic", "canonical", "least_pivot", "offered", "pull_back"),
    *("reported", "information", "classical", "assumes_distribution", "likelihood", "quantiles", "for_replicates"),
    *("limit", "correction", "fits_amounts", "noise_power"),
)
"""The members of a loss that follow from its formula, and so need not hold for a subclass with another."""
MIXED_NOISE = 0.75
"""The `noise_power` halfway between a count's noise and noise that multiplies."""


class Fitted(NamedTuple):
    """A fit as a loss sees it on the host: the rows without padding, and the model's values at them."""

    rows: Rows
    fitted: Float[np.ndarray, "D n"]
    dispersion: Float[np.ndarray, "e n"] | MaybeNone
    objective: float
    columns: int


class NewRows(NamedTuple):
    """Rows that are to be predicted: their fitted shares and precision, and their totals of counts, or 0 if unknown."""

    shares: Float[np.ndarray, "D m"]
    precision: Float[np.ndarray, " m"] | MaybeNone
    totals: Float[np.ndarray, " m"]


@dataclass(frozen=True)
class Loss(abc.ABC):
    """A row's loss, from its response, its fitted log shares and any parameter of the loss's own.

    A subclass needs only a `name` and `row_loss`; with a parameter of its own, also `precision = "1"`. It then has
    Newton steps, errors, effects, the bootstrap, batches and penalties, under every predictor and link. It overrides
    the rest for speed, or for what is particular to it. Instances are static arguments of the compiled programs.

    A subclass with another `row_loss` or `cell` inherits none of the `SHORTCUTS` that were derived from its parent's,
    unless it is declared with `keeps_shortcuts=True`.
    """

    fits_amounts: ClassVar[bool] = False
    """Whether a score is the mean of an amount, which is its `information`, less that amount, tail and all."""
    fused: ClassVar[bool] = False
    """Whether it has `expand`."""
    smooth: ClassVar[bool] = True
    """False for sum |y - m|, whose kinks need steps of their own."""
    bounded: ClassVar[bool] = True
    """Whether its optimum may ignore rows that pull a KL start far away, so that it needs further starts."""
    canonical: ClassVar[bool] = False
    """Whether it is KL, whose fit is the start of the others."""
    quadratic: ClassVar[bool] = False
    """Whether it is least squares, which one step solves and which has exact finite-sample theory."""
    classical: ClassVar[bool] = False
    """Whether it assumes a distribution, and so has classical errors."""
    needs_positive: ClassVar[bool] = False
    """Whether it takes the logarithm of the response."""
    correction: ClassVar[Literal["pairwise", "analytic"] | None] = "analytic"
    """How a short panel's slopes lose their bias; `None` if they have none.

    "pairwise" serves logits alone, and weighs a row by its total if the loss `reads_totals`.
    """
    separable: ClassVar[bool] = True
    """Whether it is a sum over rows. One that is not has `coupling` and `row_scores`, as Cox's does."""
    least_pivot: ClassVar[float] = 0.0
    """The smallest pivot of its equilibrated Hessian that can be trusted. A solve that meets a smaller one gives up."""

    def __init_subclass__(cls, keeps_shortcuts: bool = False) -> None:
        members = [vars(base) for base in cls.__mro__]

        def depth(name: str) -> int:
            return next((i for i, own in enumerate(members) if name in own), len(members))

        # What stands beside `row_loss` holds for any `cell`, and what `Loss` says holds for any `row_loss`.
        general = vars(Loss) | members[depth("row_loss")]
        for name in SHORTCUTS:
            if depth(name) > min(depth("row_loss"), depth("cell")):
                setattr(cls, name, (members[depth(name)] if keeps_shortcuts else general)[name])

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def row_loss(self, row: Rows, fitted: Float[Array, " D"], dispersion: Float[Array, " e"] | None) -> Array:
        """The loss of one row, of which `row.y` is the shares. A part not on offer has a log share of -inf."""

    @property
    def precision_formula(self) -> str | None:
        """The right-hand side for the logarithm of its own parameter, which a subclass gives as `precision`."""
        return getattr(self, "precision", None)

    @property
    def reads_totals(self) -> bool:
        return False

    @property
    def models_total(self) -> bool:
        """Whether its own parameters are the coefficients of the log total."""
        return False

    def dispersion(self, rows: Rows) -> Dense | Constant | None:
        """The predictor of its own parameters, at zero."""
        return None if rows.dispersion is None else Dense(np.zeros((rows.dispersion.shape[-2], 1)), source="dispersion")

    def start(self, model: Model, rows: Rows) -> Model | None:
        """Where a solve starts, if it has a way of its own."""
        return None

    def start_dispersion(self, rows: Rows, fitted: Cells) -> Float[Array, "e n"]:
        """A guess at its own parameters in each row, given a rough fit of the mean."""
        return jnp.zeros_like(rows.weights)[None]

    def offered(self, rows: Rows) -> Any:
        """The cells that it models."""
        return rows.available

    def check(self, rows: Rows) -> None:
        """On the host: raise a `DataError` if it cannot be fitted to these rows."""
        return

    def value(self, rows: Rows, fitted: Cells, dispersion: Any) -> Float[Array, ""]:
        """The weighted sum of `row_loss`."""
        losses = jax.vmap(self.row_loss, -1)(rows.replace(mesh=None), fitted, dispersion)
        return jnp.sum(jnp.where((rows.weights == 0) & ~jnp.isfinite(losses), 0, losses) * rows.weights)

    def expand(self, rows: Rows, logits: Cells, dispersion: Any) -> tuple[Array, Expansion]:
        """`value` under the linear link, with its derivatives in closed form."""
        raise NotImplementedError

    def slopes(self, rows: Rows, logits: Cells, dispersion: Any) -> tuple[Array, Eta]:
        """`value` under the linear link, with its gradient."""
        if self.fused:
            value, expansion = self.expand(rows, logits, dispersion)
            return value, expansion.gradient

        def total(logits: Cells, dispersion: Any) -> Array:
            return self.value(rows, softmax(jnp.where(rows.weights > 0, logits, 0), rows.available)[0], dispersion)

        value, (slopes, own) = jax.value_and_grad(total, (0, 1))(logits, dispersion)
        return value, Eta(slopes, slopes, dispersion=own)

    def pull_back(self, link: Link, eta: Eta, rows: Rows, slopes: Cells) -> Eta:
        """The estimating functions in eta, given those in the log shares."""
        return jax.vjp(lambda eta: link(eta, rows.available), eta)[1](slopes)[0]

    def reported(self, objective: Array, rows: Rows, fitted: Cells) -> Array:
        """The mean objective that users see, where it differs from the one minimized."""
        return objective

    def information(self, fit: Fitted) -> Float[np.ndarray, "D n"]:
        """On the host: how much each cell is expected to say about its logit, up to one factor."""
        return np.exp(fit.fitted)

    def noise_power(self, fit: Fitted) -> np.ndarray | float:
        """On the host: the power of `information` with which a score's noise is taken to grow, where it is pooled.

        It is 1/2 for a count's noise, and 1 for noise that multiplies. A share's variance is at most m (1 - m), that
        of one choice. As it nears that, the power falls from `MIXED_NOISE` to 1/2.
        """
        shares, weights = np.exp(fit.fitted), fit.rows.weights
        seen, most = (np.vecdot(np.sum(a * a, axis=0), weights)[..., None] for a in (fit.rows.y - shares, shares))
        return MIXED_NOISE - 0.25 * np.minimum(seen / np.maximum(1 - most, 1e-100), 1)

    def assumes_distribution(self, y: Float[np.ndarray, "D n"]) -> bool:
        """Whether a fit of this response has classical errors."""
        return self.classical

    def likelihood(self, fit: Fitted) -> tuple[float, int] | None:
        """On the host: the log-likelihood, and how many parameters it has beside the model's; or `None`."""
        return None

    def quantiles(self, fit: Fitted, new: NewRows, tails: np.ndarray) -> Float[np.ndarray, "2 D m"] | None:
        """On the host: those of new rows' shares; `None` if it assumes no distribution."""
        return None

    @property
    def for_replicates(self) -> "Loss":
        """This loss, solved only as exactly as a bootstrap replicate needs."""
        return self

    @property
    def limit(self) -> "Loss | None":
        """What it becomes as its precision runs to infinity, if that is a model."""
        return None


def simulated(draw: Callable[[slice], np.ndarray], shape: tuple[int, ...], tails: Any) -> Float[np.ndarray, "2 D m"]:
    """Quantiles over the last axis of `draw(rows)`, which gives parts x those rows x `DRAWS`."""
    step, ranks = max(1, (1 << 18) // (shape[0] * DRAWS)), np.round(np.multiply(tails, DRAWS + 1) - 1).astype(int)
    runs = (np.sort(draw(slice(start, start + step))) for start in range(0, shape[1], step))
    return np.moveaxis(np.concatenate([run.take(ranks, -1, mode="clip") for run in runs], axis=1), -1, 0)
