"""`Setup`: a problem as the solver takes it, in whitened or standardized columns, with the way back to the raw ones."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcoda.design.problem import Problem, pad
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError, listing
from jaxcoda.estimation.columns import check_size, partial_by_part, whiten_side
from jaxcoda.estimation.first_stage import FirstStage
from jaxcoda.estimation.folding import Fold, find_fold
from jaxcoda.estimation.outcomes import limit_effects, without_constant
from jaxcoda.estimation.projection import Factors, apart_from_factors
from jaxcoda.estimation.separation import Pinned, Separation
from jaxcoda.losses import Loss
from jaxcoda.models import ByPart, Link, Model, Nested, PartColumns, Pins, Side, template
from jaxcoda.optim.objective import DENSE_LIMIT
from jaxcoda.runtime.parameters import Fixed, count
from jaxcoda.runtime.rows import Rows, padded_size


@dataclass(frozen=True, eq=False)
class Setup:
    """Rows and a template for the solver.

    Attributes:
        spec: The model.
        sample: The rows fitted.
        loss: The loss to minimize.
        rows: The padded, conditioned rows. Their `available` leaves out the pinned cells too.
        template: The model at zero.
        sides: How each design was conditioned, by its field of `Rows`.
        factors: The absorbed factors.
        by_part: How the by-part columns were conditioned.
        available: `rows.available` before any part was pinned.
        fold: The factor among the terms that is absorbed as well, if there is one.
        pinned: The pins, if a level lacks a part.
        first: The first stage, if the endogenous columns of `rows` are its fitted values.
    """

    spec: Specification
    sample: Sample
    loss: Loss
    rows: Rows
    template: Model
    sides: dict[str, Side]
    factors: Factors
    by_part: PartColumns | None
    available: np.ndarray | None
    fold: Fold | None = None
    pinned: Pinned | None = None
    first: FirstStage | None = None

    @property
    def columns(self) -> int:
        """How many independent row-level columns the mean has."""
        return int(self.sides["x"].to_raw.any(axis=0).sum())

    @property
    def absorbed(self) -> int:
        """How many columns the absorbed factors stand for."""
        return self.factors.rank

    @property
    def parameters(self) -> int:
        """How many independent parameters are estimated."""
        model, d = self.template, self.template.dense.coef.shape[1]
        size = count(model.replace(absorbed=None)) + d * (self.absorbed + self.columns - len(self.rows.x))
        if self.pinned is None:
            return size
        free = np.einsum("dkk,d->", model.dense.unidentified.value, 1 / (self.rows.y @ self.rows.weights))
        return size - round(free) - sum(int(lacking.sum()) for lacking in self.pinned.separation.absorbed)

    def replace(self, **changes: Any) -> "Setup":
        return dataclasses.replace(self, **changes)

    def unfolded(self) -> "Setup":
        """The setup in which every term has columns."""
        if self.fold is None:
            return self
        return set_up(dataclasses.replace(self.fold.problem, x=self.fold.problem.x.copy()))

    def with_pins(self, pinned: Pinned | None) -> "Setup":
        """The setup with these pins in place of its own."""
        if pinned is None or not pinned.cells.any():
            template = self.template.replace(dense=self.template.dense.replace(unidentified=None))
            return self.replace(rows=self.rows.replace(available=self.available), template=template, pinned=None)
        rows = self.rows.replace(available=~pinned.cells if self.available is None else self.available & ~pinned.cells)
        return self.replace(rows=rows, pinned=pinned).anchored()

    def anchored(self) -> "Setup":
        """The setup with curvature, of each part's own size, along the coefficients that its pins leave free."""
        if self.pinned is None:
            return self
        curvature = self.pinned.unidentified(self.rows) * (self.rows.y @ self.rows.weights)[:, None, None]
        return self.replace(
            template=self.template.replace(dense=self.template.dense.replace(unidentified=Fixed(curvature)))
        )

    def limits(self, combinations: np.ndarray | None = None) -> np.ndarray | None:
        """See `Pinned.limits`. They are those of the coefficients, or of some combinations of them."""
        if self.pinned is None:
            return None
        projectors = self.template.dense.unidentified.value / (self.rows.y @ self.rows.weights)[:, None, None]
        to_raw = self.sides["x"].to_raw
        return self.pinned.limits(projectors, to_raw if combinations is None else combinations @ to_raw)

    def restore(self, model: Model) -> Model:
        """The parameters for the raw columns. It is linear, and they may have leading axes."""
        # Under nests the solver's by-part columns are only scaled.
        columns = self.by_part
        if columns is not None and not model.link.linear:
            columns = columns._replace(coef=0 * columns.coef)
        raw = model.restore({**self.sides, "by_part": columns})
        if self.fold is not None and raw.absorbed is not None:
            self.fold.place(raw.dense.from_full(raw.absorbed.effects[0]).coef, raw.dense.coef)
            raw = raw.replace(absorbed=None)
        return raw.replace(pins=self._pins())

    def _pins(self) -> Pins | None:
        if self.pinned is None:
            return None
        (_, coef, effects), side = self.pinned.indicators, self.sides["x"]
        indicators = ((side.to_raw @ coef.T).T, *self.factors.split(effects - coef @ side.effects))
        parts = np.array([level.parts for level in self.pinned.levels], bool).reshape(len(coef), len(self.rows.y))
        return Pins(Fixed(indicators), parts, self.pinned.separation.absorbed)


def arrange(problem: Problem) -> Rows:
    """A problem's raw arrays as padded rows, with the shared by-part columns first."""
    sample, loss, size = problem.sample, problem.spec.family.loss, problem.x.shape[1]
    rows = Rows(
        x=problem.x,
        y=pad(sample.y, size, sample.y[:, :1]),
        weights=pad(sample.weights, size, 0),
        available=None if sample.available is None else pad(sample.available, size, sample.available[:, :1]),
        totals=pad(sample.totals, size, sample.totals[0]) if loss.reads_totals else None,
        by_part=problem.by_part,
        levels=problem.levels,
        layers=None if problem.factors.layers is None else problem.factors.at_rows(problem.factors.layers),
        dispersion=problem.dispersion,
        offset=problem.offset,
        risk=None if sample.risk is None else np.pad(sample.risk, ((0, 0), (0, size - sample.n)), "edge"),
        slots=0 if sample.risk is None else padded_size(max(int(sample.y.sum()), 320)),
    )
    if (own := by_part_template(problem.spec)) is not None and np.any(np.diff(own.order) < 0):
        rows = rows.replace(by_part=rows.by_part[own.order])
    return rows


def by_part_template(spec: Specification) -> ByPart | None:
    if spec.design.by_part is None:
        return None
    each = np.array(spec.design.by_part.each)
    return ByPart(
        np.zeros(np.sum(~each)), np.zeros((each.sum(), len(spec.response.parts))), np.argsort(each, stable=True)
    )


def absorbed_factors(problem: Problem) -> Factors:
    """A problem's absorbed factors, if its method can have them."""
    family, labels = problem.spec.family, problem.factors.labels
    if labels and not (family.loss.smooth and family.link.linear):
        raise DataError(
            f"Absorbed effects need a smooth method without nests. Write the factor as a term, C({labels[0]}), or use "
            "another method, such as 'kl'."
        )
    return problem.factors


def set_up(problem: Problem, may_fold: bool = False) -> Setup:
    """Condition a problem for an unpenalized fit. Its design is overwritten, unless a factor is folded."""
    spec, design, rows = problem.spec, problem.spec.design, arrange(problem)
    loss, link, factors = spec.family.loss, spec.family.link, absorbed_factors(problem)
    separation = (
        Separation.find(design, problem.sample.frame, rows, factors) if link.linear and len(rows.y) > 1 else None
    )
    fold = find_fold(problem) if may_fold and separation is None else None
    if fold is not None:
        factors = Factors(fold.codes[None], (fold.levels,), (fold.term,))
        rows = rows.replace(levels=factors.codes)
    replaced = [] if fold is None else fold.replaced
    check_size(len(design.spans[0]) - len(replaced), len(rows.y))
    sides = {"x": whiten_side(rows.x, design, design.spans[0], rows.weights, factors, replaced)}
    if not loss.separable:
        sides["x"] = without_constant(sides["x"])
    if len(design.spans) > 1:
        sides["between"] = whiten_side(rows.x, design, design.spans[1], rows.weights, None)
    if spec.precision is not None:
        sides["dispersion"] = whiten_side(
            rows.dispersion.copy(), spec.precision, spec.precision.spans[0], rows.weights, None
        )
    rows = rows.replace(**{name: side.x for name, side in sides.items()})
    if loss.bounded and link.linear and (design.categorical or design.absorbed):
        rows = rows.replace(covariates=apart_from_factors(rows.x, sides["x"].to_raw, design))
    own, columns = by_part_template(spec), None
    if own is not None and design.by_part is not None:
        names = [design.by_part.columns[i] for i in own.order]
        columns = partial_by_part(rows, names, len(own.shared), design, factors)
        rows = rows.replace(by_part=columns.cells if link.linear else rows.by_part / columns.scale[:, None, None])
    loss.check(rows)
    rows = rows.replace(available=loss.offered(rows))
    model = template(loss, link, rows, own, factors.sizes)
    if spec.family.outcome is not None and design.absorbed:
        model = model.replace(absorbed=limit_effects(spec.family.outcome, rows, factors))
    setup = Setup(spec, problem.sample, loss, rows, model, sides, factors, columns, rows.available, fold)
    if not link.linear:
        _check_nested(setup)
    return setup if separation is None else setup.with_pins(separation.pin(rows))


def unidentified_nests(link: Link, rows: Rows) -> np.ndarray:
    """The nests whose inclusive value moves only as the between-nest terms do, whatever the coefficients."""
    assert isinstance(link, Nested)
    z, K, weights = rows.x if rows.between is None else rows.between, len(link.nests), rows.weights
    logits = np.random.default_rng(0).normal(size=(len(rows.y), len(rows.x))) @ rows.x / np.sqrt(len(rows.x))
    logits = logits if rows.by_part is None else logits + rows.by_part.mean(axis=0)
    logits = logits if rows.available is None else np.where(rows.available, logits, -50)
    inclusive = np.stack([np.logaddexp.reduce(logits[list(link.nests[b])]) for b in link.branching])
    own = inclusive - (inclusive * weights) @ z.T @ z
    values, vectors = np.linalg.eigh(
        (np.eye(K) - 1 / K)[np.ix_(link.branching, link.branching)] * ((own * weights) @ own.T)
    )
    return link.branching[np.abs(vectors[:, values < 1e-13]).max(axis=1, initial=0) > 1e-3]


def _check_nested(setup: Setup) -> None:
    if count(setup.template) > DENSE_LIMIT:
        raise DataError(f"A nested fit takes at most {DENSE_LIMIT:,} for columns x parts. Use fewer of either.")
    if len(nests := unidentified_nests(setup.template.link, setup.rows)):
        raise DataError(
            f"The dissimilarity (lambda) of nest {listing(repr(setup.spec.family.labels[b]) for b in nests)} is not "
            "identified: no covariate moves its inclusive value apart from the between-nest terms. Add a continuous "
            "covariate, or give fewer terms in Nests(between=...)."
        )
