"""Choosing the loss and the link from the arguments of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxcoda.design.nests import Nests, nest_positions
from jaxcoda.design.response import Response
from jaxcoda.errors import DataError
from jaxcoda.losses import Loss, Outcome, find_loss
from jaxcoda.losses.least_squares import Gaussian, LeastSquares, TwoStep
from jaxcoda.models import Identity, Link, Nested, Softmax


@dataclass(frozen=True)
class Family:
    """A loss and a link.

    Attributes:
        method: The loss as it was asked for, or `None` for least squares on a scalar response.
        loss: The loss that is minimized. Under nests, least squares on log-ratios has two estimators of its own.
        link: From the linear predictors to the mean.
        nests: The nests, with their parts by name.
    """

    method: Loss | None
    loss: Loss
    link: Link
    nests: Nests | None = None

    @property
    def name(self) -> str:
        return self.loss.name

    @property
    def outcome(self) -> Outcome | None:
        """The loss, if it is one of events, counts or survival."""
        return self.loss if isinstance(self.loss, Outcome) else None

    @property
    def formulas(self) -> dict[str, str]:
        """The right-hand sides of further designs, by name."""
        between = {} if self.nests is None or self.nests.between is None else {"between": self.nests.between}
        return between | ({"precision": self.loss.precision} if hasattr(self.loss, "precision") else {})

    @property
    def labels(self) -> list[str]:
        """The names of the nests."""
        return [] if self.nests is None else list(self.nests.groups)

    @property
    def nest_numbers(self) -> tuple[int, ...] | None:
        """Each part's nest, if there are nests."""
        return tuple(self.link.numbers.tolist()) if isinstance(self.link, Nested) else None


def choose_family(method: Any, response: Response, available: Any, nests: Any) -> Family:
    loss = find_loss("cox" if method is None and response.censored else method, outcomes=True)
    if response.censored == loss.separable:
        raise DataError(
            f"Cox's model, and no other method, takes Surv(time, event) on the left; this is {response.name!r} by "
            f"{loss.name!r}. Change one of them."
        )
    if not response.compositional:
        if not (method is None or isinstance(loss, Outcome)) or available is not None or nests is not None:
            raise DataError(
                f"{response.name!r} is one number per row, which is fitted by least squares, 'logistic' or 'poisson': "
                f"the other methods, `available` and `nests` need a composition, such as '{response.name} + "
                f"I(1 - {response.name})'."
            )
        return Family(loss, loss, loss.link) if isinstance(loss, Outcome) else Family(None, LeastSquares(), Identity())
    if isinstance(loss, Outcome):
        raise DataError(
            f"Method {loss.name!r} fits one number for each row, and {response.name!r} has parts. For counts of events "
            "and non-events, use method='multinomial'."
        )
    return Family(loss, loss, Softmax()) if nests is None else _nested(loss, nests, response.parts)


def _nested(method: Loss, nests: Any, parts: Sequence[str]) -> Family:
    options, positions = nests if isinstance(nests, Nests) else Nests(nests), nest_positions(nests, parts)
    if not 1 < len(positions) < len(parts):
        raise DataError("These nests give the ordinary logit: there must be two, and one must have several parts.")
    if not method.smooth or method.models_total:
        raise DataError(
            f"{method.name!r} with these options cannot be nested. Use a smooth divergence such as 'kl', 'dirichlet' "
            "or plain 'logratio'."
        )
    if options.sequential and not method.quadratic:
        raise DataError("The sequential estimator is least squares on log-ratios: add method='logratio'.")
    loss = TwoStep() if options.sequential else Gaussian() if method.quadratic else method
    named = {label: [parts[j] for j in members] for label, members in positions.items()}
    link = Nested(tuple(positions.values()))
    return Family(method, loss, link, Nests(named, options.between, bool(options.sequential)))
