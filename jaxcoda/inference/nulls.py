"""Null models for score tests: a fit without some of its columns, or with lambda = 1, and each unit's pull away."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcoda.errors import ConvergenceError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.search import estimate_on_host, holding_cells
from jaxcoda.estimation.separation import Pinned
from jaxcoda.estimation.setup import Setup, unidentified_nests
from jaxcoda.estimation.vcov import NeweyWest
from jaxcoda.inference.flips import flip_test, merged
from jaxcoda.inference.hessians import linearize
from jaxcoda.inference.linearization import Linearization, Scores
from jaxcoda.inference.robust import Robust
from jaxcoda.inference.short_panels import ShortPanel
from jaxcoda.inference.terms import Chosen
from jaxcoda.models import Constant, Model
from jaxcoda.optim.loop import Solution
from jaxcoda.runtime.parameters import unflatten
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import centered

SKEWED = (1.96**4 + 2 * 1.96**2 - 3) / 9
"""At 5%, skewness acts on a t statistic as this much more variance for each unit of its square (Hall, 1992)."""


@dataclass(frozen=True, eq=False)
class Null:
    """A null model's fit.

    Attributes:
        estimate: The fit that is tested.
        linear: The whole model, linearized at the null's solution.
        setup: The null model.
        tested: Reads the tested parameters from a model with a leading axis, as arrays of units x columns x equations.
        df: How many of them are independent.
        columns: The row-level columns that the first of those arrays belongs to, less what the null's explain.
    """

    estimate: Estimate
    linear: Linearization
    setup: Setup
    tested: Callable[[Any], list[np.ndarray]]
    df: int
    columns: Float[np.ndarray, "q n"]

    def _flip(self, units: np.ndarray | None) -> tuple[float, float, int]:
        """`flip` for one way of clustering, from each unit's influence on the tested parameters.

        The parts are put on one scale by their pooled noise. A part's own would hold its signal too, and hide it.
        """
        linear, n, by_part = self.linear, self.setup.sample.n, self.setup.by_part
        robust = Robust(linear, units, by_part and by_part.cells[..., :n], self.setup.rows.take(slice(n)))
        groups, model = merged(np.arange(n) if units is None else units), linear.model.replace(absorbed=None)
        kinds = [linear.scores, robust.inflated(fully=True), robust.typical(), *self._tempered(robust)]
        found = [self.tested(unflatten(model, linear.solve(linear.by_unit(scores, groups)))) for scores in kinds]
        scales = [np.sqrt(np.mean(a**2, axis=(0, 1))) + 1e-300 for a in found[0]]
        if len(self.columns):
            noise = robust.mean.of_coefficients(self.columns)
            spread = np.sqrt(noise.sum(axis=1)) + 1e-150
            scales[0], expected = spread * np.mean(scales[0] / spread), spread**-2 @ noise
        plain, inflated, typical, *tempered = (
            np.hstack([(a / s).reshape(len(a), -1) for a, s in zip(own, scales, strict=True)]) for own in found
        )
        expected = expected if len(self.columns) else np.sum(plain**2, axis=1)
        concentration = np.sum((expected / (expected.sum() + 1e-300)) ** 2) + 1e-300

        # The flips need back what the null's fit took: its root for many units, and all of it for a lone one, whose
        # score the others' only mirror. Under heavy tails a few units have probably missed the tail, and all point the
        # other way, so the pooled model sets a floor on their size, as it does for the default errors.
        ratios = np.linalg.norm(inflated, axis=1) / (np.linalg.norm(plain, axis=1) + 1e-300)
        inflated *= np.minimum(ratios, 2)[:, None] ** concentration
        floor = min(robust.mean.kurtosis * concentration, 1) * np.sum(typical**2)
        skewed = SKEWED * robust.mean.squared_skewness(self.columns) / self.df if len(self.columns) else 0
        inflated *= np.sqrt(max(1 + skewed, floor / (np.sum(inflated**2) + 1e-300)))
        observed = tempered[0].sum(axis=0) if tempered else None
        return *flip_test(plain, inflated, self.df, 1 / concentration, observed), len(plain)

    def _tempered(self, robust: Robust) -> list[Scores]:
        """For a divergence on counts of unequal depth, the scores of each part as if they showed a count's noise.

        Shallow rows often lack a rare part throughout. They then all point one way, and show none of their variance.
        Each part is taken to be as noisy as a count, or as its own residuals if they are less so, as minutes' are.
        Its zeros can add no more than if they all flipped together, so one failed sample hides nothing.
        """
        fit, sample = self.linear.fit, self.setup.sample
        counts = len(sample.y) > 1 and np.ptp(sample.totals) > 0.5 and sample.is_whole
        if self.linear.loss.classical or not counts or not len(self.columns):
            return []
        mean, y, weights, sums = np.exp(fit.fitted), fit.rows.y, fit.rows.weights, robust.mean.hat.sums
        reads = weights * sample.totals
        expected = np.minimum(mean * (y @ reads / (mean @ reads + 1e-300))[:, None], 1)  # deep rows know it best
        spread, columns = expected * (1 - expected), self.columns * weights
        dispersion = np.minimum((y - mean) ** 2 @ reads / (spread @ weights + 1e-300), 1)
        least = dispersion * (spread @ (np.sum(columns**2, axis=0) / sample.totals))
        shown = sum(np.sum(sums(column * (y - mean)) ** 2, axis=1) for column in columns)
        missed = expected * (y == 0) * np.exp(-expected * sample.totals)  # by the chance that depth explains a zero
        pulls = (sums(column * missed) for column in columns)
        together = sum(own.sum(axis=1) ** 2 - np.sum(own**2, axis=1) for own in pulls)
        factors = np.sqrt((shown + 1e-300) / (np.clip(least, shown, shown + np.maximum(together, 0)) + 1e-300))
        return [self.linear.scores._replace(cells=robust.balanced(self.linear.scores.cells * factors[:, None]))]

    def flip(self) -> tuple[float, float, int]:
        """The statistic, its p-value, and the number of units. Of two ways of clustering, the weaker counts."""
        return max(map(self._flip, independent_units(self.estimate)), key=lambda result: result[1])


def independent_units(estimate: Estimate) -> list[np.ndarray | None]:
    """Those of each way: clusters, stretches of time twice as long as the lags, or the rows."""
    sample, vcov = estimate.require_sample(), estimate.uncertainty.vcov
    if sample.clusters is not None:
        return list(sample.clusters)
    if isinstance(vcov, NeweyWest):
        return [np.arange(sample.n) // (2 * vcov.lags + 1)]
    return [sample.sets]  # the scores of a matched set's rows move together


def without(estimate: Estimate, chosen: Chosen) -> Null:
    """Refit with the whitened columns that carry the chosen ones set to zero, so that nothing compiles anew."""
    solved = estimate.require_solved()
    folded = (fold := solved.setup.fold) is not None and not set(fold.replaced).isdisjoint(chosen.columns)
    whole, carries = _isolated(solved.setup.unfolded() if folded else solved.setup, chosen.columns)
    rows, columns, own = whole.rows, whole.by_part, whole.template.by_part
    dropped = np.zeros(0, bool) if own is None else np.isin(own.order, chosen.by_part)
    rows = rows.replace(**{name: getattr(rows, name) * ~carried[:, None] for name, carried in carries.items()})
    if columns is not None:
        rows = rows.replace(by_part=rows.by_part * ~dropped[:, None, None])
        columns = columns._replace(cells=columns.cells * ~dropped[:, None, None])
    pinned = None if whole.pinned is None else whole.pinned.separation.pin(rows)
    null = whole.replace(rows=rows, by_part=columns).with_pins(pinned)
    template, link = null.template, null.template.link
    # Without the term, lambda may be barely determined, and run off. Its estimate serves as well as a refitted one.
    redundant = not link.linear and len(unidentified_nests(link, rows)) > 0
    if not link.linear:
        estimated = solved.model.dissimilarity.value
        template = _held(template, np.ones_like(estimated) if redundant else estimated)
    solution = estimate_on_host(null.loss, template, null.rows)
    if not solution.converged and whole.pinned is not None:
        null = null.with_pins(_still_vanishing(whole.pinned, null.rows, solution.model))
        solution = estimate_on_host(null.loss, null.template, null.rows)
    model = _reached(solution, f"no {', '.join(chosen.names(estimate.spec.design))}").model
    lambdas = None if link.linear else model.dissimilarity.value
    if not (link.linear or redundant):
        model = _released(model)

    # A level in which a part was never on offer keeps its pin, even if the null model has no column for that level.
    pinned, offered = whole.pinned, null.rows.available
    pinned = None if pinned is None or offered is None else dataclasses.replace(pinned, cells=pinned.cells & ~offered)
    whole = whole.replace(rows=whole.rows.replace(available=null.rows.available), template=model, pinned=pinned)
    whole = whole.anchored()
    undetermined = _undetermined(whole, carries["x"])

    def tested(model: Model) -> list[np.ndarray]:
        dense = model.dense.full[:, carries["x"]]
        if lambdas is None:
            flat = (centered(dense, axis=-1) if len(rows.y) > 1 else dense).reshape(len(dense), -1)
            found = [(flat - flat @ undetermined.T @ undetermined).reshape(dense.shape)]
        else:
            found = _nested(model, dense, carries, lambdas)
        if null.loss.models_total:
            found.append(model.dispersion.coef[:, carries["x"]])
        if own is not None:
            each = model.by_part.each[:, dropped[len(own.shared) :]].reshape(len(dense), 1, -1)
            found += [model.by_part.shared[:, None, dropped[: len(own.shared)]], each]
        return [a for a in found if a.size]

    readers = [p for name, _, p in model.predictors() if getattr(p, "source", None) in carries]
    df = sum(int(carries[p.source].sum()) * p.coef.shape[1] for p in readers) - len(undetermined)
    if own is not None:
        sizes = np.any(whole.rows.by_part != 0, axis=2).sum(axis=1)
        df += int(np.where(np.arange(len(sizes)) < len(own.shared), 1, sizes) @ dropped)
    linear = linearize(whole.loss, whole.template, whole.rows, whole.sample.n, null=True)
    if estimate.optimum is not None and (panel := ShortPanel.find(solved.setup)) is not None:
        linear = panel._replace(setup=whole).at_null(linear, null.rows, chosen.columns)
    return Null(estimate, _of_columns(linear), null, tested, df, linear.fit.rows.x[carries["x"] & link.linear])


def ordinary_logit(estimate: Estimate) -> Solution:
    """A nested fit's model, refitted with every lambda at 1."""
    setup = estimate.require_solved().setup
    template = _held(setup.template, np.ones_like(setup.template.dissimilarity.value))
    return _reached(estimate_on_host(setup.loss, template, setup.rows), "lambda = 1")


def at_ordinary_logit(estimate: Estimate) -> Null:
    setup, model = estimate.require_solved().setup, _released(ordinary_logit(estimate).model)
    linear = linearize(setup.loss, model, setup.rows, setup.sample.n, null=True)
    df, none = len(model.dissimilarity.value), setup.rows.x[:0]
    return Null(estimate, linear, setup, lambda model: [model.dissimilarity.value[:, None]], df, none)


def _isolated(setup: Setup, columns: list[int]) -> tuple[Setup, dict[str, np.ndarray]]:
    """The designs rotated so that some columns span the model without those given; and which are the others."""
    rows, carries = setup.rows, {}
    for name, span in zip(("x", "between"), setup.spec.design.spans, strict=False):
        chosen, x = [i - span.start for i in columns if i in span], getattr(rows, name)
        rotation, rank = np.eye(len(x)), 0
        if chosen:
            own = setup.sides[name].to_raw[chosen]
            rotation = np.linalg.svd(own / np.abs(own).max(axis=1, keepdims=True))[2]
            blocks = [block.columns for block in setup.spec.design.blocks if block.columns.start in span]
            others = [block.start for block in blocks if set(block).isdisjoint(columns)]
            among = [i for block in blocks if block.start not in others for i in block]
            rank = np.linalg.matrix_rank(setup.spec.design.basis(span, others)[np.isin(among, columns)])
        carries[name] = np.arange(len(x)) < rank
        rows = rows.replace(**{name: rotation @ x})
        if name == "x" and setup.by_part is not None and setup.template.link.linear:
            # The by-part columns had these columns taken out, and a model without them needs that back.
            taken = setup.by_part.coef @ rotation[:rank].T / setup.by_part.scale[:, None, None]
            rows = rows.replace(by_part=rows.by_part + taken @ rows.x[:rank])
    return setup.replace(rows=rows), carries


def _undetermined(setup: Setup, carried: np.ndarray) -> Float[np.ndarray, "m q*D"]:
    """An orthonormal basis of the changes in the tested columns' clr coefficients that no cell on offer sees."""
    D, found = len(setup.rows.y), []
    for j, projector in enumerate(() if setup.pinned is None else setup.pinned.unidentified(setup.rows)):
        values, vectors = np.linalg.eigh(projector[np.ix_(carried, carried)])
        found += [np.outer(vector, (np.arange(D) == j) - 1 / D).ravel() for vector in vectors.T[values > 1e-9]]
    _, singular, basis = np.linalg.svd(np.reshape(found, (len(found), carried.sum() * D)), full_matrices=False)
    return basis[singular > 1e-6]


def _nested(model: Any, within: np.ndarray, carries: dict[str, np.ndarray], lambdas: np.ndarray) -> list[np.ndarray]:
    """The tested coefficients within and between nests, in a form that does not depend on the order of parts."""
    link, between = model.link, model.between.full[:, carries[model.between.source]]
    inside = [within[..., list(link.nests[b])] for b in link.branching]
    if model.between.source == "x":  # what a nest's parts have in common moves the nest, through its inclusive value
        between[..., link.branching] += lambdas * np.stack([own.mean(axis=-1) for own in inside], -1)
    return [*(centered(own, axis=-1) for own in inside), centered(between, axis=-1)]


def _of_columns(linear: Linearization) -> Linearization:
    """The same, in the parameters that are no absorbed effects."""
    return linear if linear.model.absorbed is None else linear.along(np.eye(linear.columns, linear.size))


def _held(model: Model, lambdas: np.ndarray) -> Model:
    return model.replace(dissimilarity=Constant(lambdas, np.array(True)))


def _released(model: Any) -> Model:
    return model.replace(dissimilarity=model.dissimilarity.replace(held=np.array(False)))


def _still_vanishing(pinned: Pinned, rows: Rows, model: Model) -> Pinned:
    """The pins that a null model reaches by other means, such as a level's own slope on a positive covariate."""
    lost = ~holding_cells(rows.y, np.exp(model.fitted(rows)), rows.weights)
    return dataclasses.replace(pinned, cells=pinned.cells & lost)


def _reached(solution: Solution, what: str) -> Solution:
    if not solution.converged:
        raise ConvergenceError(
            f"The null model ({what}) has no optimum that the solver could reach, so there is no test."
        )
    return solution
