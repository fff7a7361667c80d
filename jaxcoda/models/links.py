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
    """

    logits: Values = None
    utility: Values = None
    between: Values = None
    dissimilarity: Values = None
    dispersion: Values = None

    @property
    def linear(self) -> Values:
        """Logits and utility together, which is all that a linear link reads."""
        if self.logits is None or self.utility is None:
            return self.utility if self.logits is None else self.logits
        return self.logits + self.utility


@dataclass(frozen=True)
class Link(abc.ABC):
    """Gives log shares, with -inf for a part that is not available; or a scalar response's mean as one part."""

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
