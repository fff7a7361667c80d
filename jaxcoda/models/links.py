"""Links: from eta and availability to the fitted response. Parts lie on the first axis, of NumPy or JAX arrays."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcoda.special import Values, namespace, softmax


class Eta(NamedTuple):
    """The linear predictors, or a derivative in them. One that a model lacks is `None`.

    Attributes:
        logits: Of the row-level terms and the absorbed effects.
        utility: Of the by-part terms.
        between: Of the choice between nests.
        dissimilarity: Lambda, for each nest of several parts.
        dispersion: The loss's own parameters.
        offset: What an outcome's link adds. It has no parameters, so it is no part of `linear`.
    """

    logits: Values = None
    utility: Values = None
    between: Values = None
    dissimilarity: Values = None
    dispersion: Values = None
    offset: Values = None

    @property
    def linear(self) -> Values:
        """Logits and utility together, which is all that a linear link reads."""
        if self.logits is None or self.utility is None:
            return self.utility if self.logits is None else self.logits
        return self.logits + self.utility


@dataclass(frozen=True)
class Link(abc.ABC):
    """Gives log shares, with -inf for a part that is not available; or a scalar response's linear predictor."""

    linear: ClassVar[bool] = True
    """Whether `Eta.linear` is the fitted response up to a constant in each row, so that a loss's own kernel serves."""

    @abc.abstractmethod
    def __call__(self, eta: Eta, available: Bool[Values, "D ..."] | None) -> Float[Values, "D ..."]: ...

    def mean(self, fitted: Values) -> Values:
        """The mean response, from what the link gives."""
        return namespace(fitted).exp(fitted)


@dataclass(frozen=True)
class Identity(Link):
    def __call__(self, eta: Eta, available: None) -> Values:
        return eta.linear

    def mean(self, fitted: Values) -> Values:
        return fitted

    def slope(self, fitted: Values, logarithmic: Values = False) -> Values:
        """The derivative of the mean, or of its logarithm."""
        xp = namespace(fitted)
        return 1 / xp.where(logarithmic, xp.maximum(fitted, 0), 1)


@dataclass(frozen=True)
class Log(Identity):
    """Gives the logarithm of the mean."""

    def __call__(self, eta: Eta, available: None) -> Values:
        return eta.linear if eta.offset is None else eta.linear + eta.offset

    def mean(self, fitted: Values) -> Values:
        return namespace(fitted).exp(fitted)

    def slope(self, fitted: Values, logarithmic: Values = False) -> Values:
        return namespace(fitted).where(logarithmic, 1, self.mean(fitted))

    def of_mean(self, mean: Values) -> Values:
        """The inverse of `mean`."""
        return np.log(mean)


@dataclass(frozen=True)
class Logit(Log):
    """Gives the log odds."""

    def chances(self, fitted: Values) -> tuple[Values, Values]:
        """The risk and 1 less the risk, each to full precision."""
        xp, high = namespace(fitted), fitted > 0
        odds = xp.exp(xp.where(high, -fitted, fitted))
        return xp.where(high, 1, odds) / (1 + odds), xp.where(high, odds, 1) / (1 + odds)

    def mean(self, fitted: Values) -> Values:
        return self.chances(fitted)[0]

    def slope(self, fitted: Values, logarithmic: Values = False) -> Values:
        risk, rest = self.chances(fitted)
        return rest * namespace(fitted).where(logarithmic, 1, risk)

    def of_mean(self, mean: Values) -> Values:
        return np.log(mean) - np.log1p(-mean)


@dataclass(frozen=True)
class Softmax(Link):
    def __call__(self, eta: Eta, available: Values | None) -> Values:
        return softmax(eta.linear, available)[0]


class Levels(NamedTuple):
    """Log shares of the parts within their nests, log shares of the nests, and the inclusive values."""

    inside: Float[Values, "D ..."]
    nests: Float[Values, "K ..."]
    inclusive: Float[Values, "K ..."]


@dataclass(frozen=True)
class Nested(Link):
    """The two-level nested logit, given the positions of each nest's parts.

    A by-part term is divided by its nest's lambda, the form that is consistent with utility.
    """

    nests: tuple[tuple[int, ...], ...]
    linear: ClassVar[bool] = False

    @property
    def branching(self) -> np.ndarray:
        """The nests of several parts: those that have a lambda."""
        return np.flatnonzero([len(nest) > 1 for nest in self.nests])

    @property
    def inner_parts(self) -> list[int]:
        """The parts that have within-nest coefficients: all but the last of each nest."""
        return [part for nest in self.nests for part in nest[:-1]]

    @property
    def numbers(self) -> np.ndarray:
        """Each part's nest."""
        return membership(self.nests).argmax(axis=0)

    def levels(self, eta: Eta, available: Values | None) -> Levels:
        xp, logits = namespace(available, *eta), eta.logits
        slots = np.full(len(self.nests), len(self.branching))
        slots[self.branching] = np.arange(len(self.branching))
        slopes = xp.concatenate([eta.dissimilarity, xp.ones_like(logits[:1])])[slots]
        if eta.utility is not None:
            logits = logits + eta.utility / slopes[self.numbers]
        member = membership(self.nests).T.reshape(len(logits), -1, *[1] * (logits.ndim - 1))
        present = member if available is None else member & available[:, None]
        alive: Values = present.any(axis=0)
        # A nest with nothing available gets a finite stand-in, which keeps NaN out of the gradient.
        inclusive = softmax(logits[:, None], present | ~alive[None])[2]
        inside = xp.where(present.any(axis=1), logits - inclusive[self.numbers], -xp.inf)
        return Levels(inside, softmax(eta.between + slopes * inclusive, alive)[0], inclusive)

    def __call__(self, eta: Eta, available: Values | None) -> Values:
        levels = self.levels(eta, available)
        return levels.inside + levels.nests[self.numbers]


def membership(nests: Sequence[Sequence[int]]) -> Bool[np.ndarray, "K D"]:
    """Which parts belong to each nest."""
    return np.array([np.isin(np.arange(sum(map(len, nests))), nest) for nest in nests])
