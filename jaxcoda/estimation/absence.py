"""How common a part may be in a level that lacks it, where it was on offer.

A part's share has the variance phi x m x (1 - m), as if it came in lumps of size phi. The other rows hold the worth of
k such lumps. A level in which `expected` are due then has none with the chance (1 + expected / k)^-k: the exact test
of two Poisson counts. Every bound and p-value of an absent part is that chance, solved one way or the other.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcoda.estimation.outcomes import at_limit, without_limits
from jaxcoda.estimation.projection import Projection
from jaxcoda.estimation.setup import Setup
from jaxcoda.models import Model, level_sums
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import is_whole

Column = Float[np.ndarray, " n"]


class Absences(NamedTuple):
    """What bounds the pinned shares. NaN marks what has no bound.

    Attributes:
        offsets: For each pinned level of the row-level terms and then each absorbed level, what must be added to a
            part's logit for one lump to be due there.
        lumps: Each part's k.
        compared: The k of the rows with which each of some combinations of coefficients compares those levels.
    """

    offsets: Float[np.ndarray, "L D"]
    lumps: Float[np.ndarray, " D"]
    compared: Float[np.ndarray, "q D"]


def level_counts(model: Model) -> list[int]:
    """How many of the `offsets` belong to the row-level terms, and to each absorbed factor."""
    return [len(model.pins.parts) if model.pins else 0, *map(len, model.absorbed.effects if model.absorbed else ())]


def most_expected(lumps: np.ndarray, level: float) -> np.ndarray:
    """The logarithm of the most lumps that may be due where none was seen.

    >>> print(np.exp(most_expected(np.array([1, 1e9]), 0.95)).round(2))
    [39.    3.69]
    """
    rate = -np.log((1 - level) / 2) / lumps
    return np.log(lumps) + rate + np.log(-np.expm1(-rate))


def chance(log_expected: np.ndarray, lumps: np.ndarray) -> np.ndarray:
    """The two-sided p-value of seeing none: the inverse of `most_expected`."""
    return np.minimum(2 * np.exp(-lumps * np.logaddexp(0, log_expected - np.log(lumps))), 1)


@np.errstate(divide="ignore", invalid="ignore")
def find_absences(
    setup: Setup, log_odds: Float[np.ndarray, "D n"], ways: list[Int[np.ndarray, " n"]], combinations: np.ndarray
) -> Absences:
    """`log_odds` are the model's without its pins, against the parts that are present. `ways` hold clusters."""
    assert setup.pinned is not None
    sample, pinned, n = setup.sample, setup.pinned, setup.sample.n
    x, weights, factors = setup.rows.x[:, :n], sample.weights, setup.factors
    factors = type(factors)(factors.codes[:, :n], factors.sizes, factors.labels)
    odds = np.exp(np.clip(log_odds, -150, 150))
    offered = np.ones(odds.shape, bool) if sample.available is None else sample.available
    amounts = sample.y * sample.totals
    unit = np.allclose(amounts, amounts.round(), rtol=1e-12, atol=1e-9) / sample.totals
    whitened = combinations @ setup.sides["x"].to_raw
    through = whitened @ pinned.indicators.coef.T

    starts = np.cumsum([len(pinned.levels), *factors.sizes])
    found = Absences(*(np.full((*shape, len(odds)), np.nan) for shape in ([starts[-1]], [], [len(combinations)])))
    for j in np.flatnonzero((cells := pinned.cells[:, :n] & offered).any(axis=1) & sample.y.any(axis=1)):
        # Only KL's fitted shares add up to those observed. A likelihood can put a rare part's far higher.
        others = offered[j] & ~cells[j]
        odds[j] *= weights @ sample.y[j] / (weights @ (others * np.minimum(odds[j], 1)))
        shares = np.where(others, np.minimum(odds[j], 1), 0)
        information = weights * shares * np.maximum(1 - shares, 1e-9)
        fit = Projection(x, factors, information / information.sum())
        noise = _Noise.of(sample.y[j], shares, weights, fit.leverage(), unit, ways)
        found.lumps[j] = information.sum() ** 2 / noise.variance(weights, information / weights)[0]

        groupings = [
            (i, level.rows[:n] - 1, np.ones(1, bool)) for i, level in enumerate(pinned.levels) if level.parts[j]
        ]
        groupings.sort(key=lambda grouping: -grouping[1].sum())
        listed = len(groupings)
        groupings += zip(starts, factors.codes, (own[:, j] for own in pinned.separation.absorbed), strict=False)
        unexplained = whitened
        for g, (start, codes, own) in enumerate(_witnesses(groupings, offered[j])):
            size, mass = len(groupings[g][2]), weights * odds[j] * own
            due = np.bincount(codes, mass, size)
            scale = noise.variance(weights * own, odds[j], codes, size, between=g < listed) / due**2
            found.offsets[start : start + size, j] = np.log(scale)
            information = information + mass * np.nan_to_num(scale)[codes]
            if g < listed and own.any():
                unexplained = unexplained - np.outer(through[:, start], fit.x @ mass / due)

        # A coefficient that also rests on a slope within the level has no bound.
        known = np.linalg.norm(unexplained @ fit.null, axis=1) < 1e-6 * np.linalg.norm(whitened, axis=1)
        slopes = through @ ~np.isnan(found.offsets[: starts[0], j])
        if (wanted := np.flatnonzero(known & (np.abs(slopes) > 1e-9 * np.abs(through).max(axis=1, initial=0)))).size:
            total, spread = information.sum(), information / weights * (shares > 0)
            pulls = whitened[wanted] @ Projection(x, factors, information / total).influences() * weights / total
            found.compared[wanted, j] = slopes[wanted] ** 2 / np.concatenate([noise.variance(a, spread) for a in pulls])
    return found


@np.errstate(all="ignore")
def find_missing_events(setup: Setup, model: Model, rows: Rows, ways: list[Int[np.ndarray, " n"]]) -> Absences:
    """The same for an outcome's absorbed levels that have no events, or nothing else. It has one part."""
    sample, weights, eta = setup.sample, setup.sample.weights, model.fitted(rows)[0]
    factors = type(setup.factors)(rows.levels, setup.factors.sizes, setup.factors.labels)
    # A count is taken as a vanishing share of some whole.
    whole = 1.0 if np.isfinite(setup.loss.largest) else 1e9 * sample.y.max()  # type: ignore[attr-defined]
    shares, unit = model.link.mean(eta) / whole, np.full(sample.n, is_whole(sample.y).all() / whole)
    information = weights * shares * (1 - shares)
    leverage = Projection(setup.rows.x[:, : sample.n], factors, information / information.sum()).leverage()
    free = weights * ~at_limit(eta)
    noise = _Noise.of(sample.y[0] / whole, shares, free, leverage, unit, ways)
    log_odds = -np.sign(eta) * without_limits(model).fitted(rows)[0]
    groupings = [(0, rows.levels[f], at_limit(own[:, 0])) for f, own in enumerate(model.absorbed.effects)]
    offsets = []
    for (_, codes, own), size in zip(_witnesses(groupings, weights > 0), factors.sizes, strict=True):
        np.maximum.at(largest := np.full(size, -np.inf), codes[own], log_odds[own])
        odds = np.where(own, np.exp(log_odds - largest[codes]), 0) / whole
        due = np.bincount(codes, weights * odds, size)
        offsets.append(np.log(noise.variance(weights * own, odds, codes, size, between=False) / due**2) - largest)
    lumps = information.sum() ** 2 / noise.variance(weights, information / weights)
    return Absences(np.concatenate(offsets)[:, None], lumps, np.full(model.dense.full.shape, np.nan))


def _witnesses(
    groupings: list[tuple[int, Int[np.ndarray, " n"], Bool[np.ndarray, " L"]]], offered: Bool[np.ndarray, " n"]
) -> list[tuple[int, Int[np.ndarray, " n"], Bool[np.ndarray, " n"]]]:
    """The rows whose zero only one level explains. Taken in order, a level that has none leaves its rows to the others.

    A grouping is its first level's position, each row's level (-1 for none), and which levels lack the part.
    """
    inside = [(codes >= 0) & lacking[codes] & offered for _, codes, lacking in groupings]
    pins = np.sum(inside, axis=0)
    for rows, (_, codes, lacking) in zip(inside, groupings, strict=True):
        dropped = rows & (np.bincount(codes[rows & (pins == 1)], minlength=len(lacking)) == 0)[codes]
        rows &= ~dropped
        pins -= dropped
    pairs = zip(inside, groupings, strict=True)
    return [(start, codes.clip(0), rows & (pins == 1)) for rows, (start, codes, _) in pairs]


class _Noise(NamedTuple):
    """A part's phi in each row; and for each way of clustering, its units and the phi that their rows have in common.

    The last is given twice: as the residuals show it, and with what the fit takes up of whole clusters.
    """

    row: Column
    common: list[tuple[Int[np.ndarray, " n"], float, float]]

    @classmethod
    def of(
        cls, y: Column, shares: Column, weights: Column, leverage: Column, unit: Column, ways: list[np.ndarray]
    ) -> "_Noise":
        """What the fit takes up of a row could all be noise. One count is the share `unit`: more in a shallow row."""
        residuals, spread = weights * (y - shares), weights**2 * shares * np.maximum(1 - shares, 1e-9)
        y = weights * np.where(shares > 0.5, 1 - y, y)  # the noise of a common part is that of the rest
        squares = residuals**2 + leverage * y**2
        common = []
        for units in ways:
            sums, amounts, roots, taken = level_sums(
                np.array([residuals, y, np.sqrt(spread), leverage]), units, units.max() + 1
            ).T
            pairs = roots @ roots - spread.sum()
            seen = sums @ sums - residuals @ residuals
            whole = sums @ sums + np.minimum(taken, 1) @ amounts**2 - squares.sum()
            # Where no cluster has two rows of the part, they may be as alike as can be.
            own = np.array([seen, whole]) / pairs if pairs > 1e-9 * spread.sum() else [squares.sum() / spread.sum()] * 2
            common.append((units, max(own[0], 0), max(own[1], 0)))
        return cls(max((squares.sum() - spread @ unit) / spread.sum(), 0) + unit, common)

    def variance(
        self, weights: Column, spread: Column, codes: np.ndarray | None = None, size: int = 1, between: bool = True
    ) -> Float[np.ndarray, " size"]:
        """That of each level's weighted sum of shares, whose variances are phi x `spread`."""
        codes, roots = np.zeros(len(weights), int) if codes is None else codes, weights * np.sqrt(spread)
        shared = [np.zeros(size)]
        for units, seen, whole in self.common:
            pairs, members = np.unique(units * size + codes, return_inverse=True)
            products = np.bincount(pairs % size, np.bincount(members, roots) ** 2, size)
            shared.append((whole if between else seen) * (products - np.bincount(codes, roots**2, size)))
        return np.bincount(codes, self.row * roots**2, size) + np.max(shared, axis=0)
