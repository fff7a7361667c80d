"""`Model`: a sequence of predictors and a link, which meet at eta."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxcoda.models.absorbed import Absorbed
from jaxcoda.models.by_part import ByPart
from jaxcoda.models.constant import Constant
from jaxcoda.models.dense import Dense
from jaxcoda.models.links import Eta, Link
from jaxcoda.models.predictor import Columns, Predictor, Taken
from jaxcoda.runtime.parameters import Fixed, Record, count, flatten
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import MaybeNone, Values, array_settings, namespace

ROLES = {
    "dense": "logits",
    "by_part": "utility",
    "between": "between",
    "dissimilarity": "dissimilarity",
    "dispersion": "dispersion",
    "absorbed": "logits",
    "anchor": "logits",
}
"""The roles that a predictor can have, in the order of the parameters, with the field of `Eta` to which each adds."""


class Pins(eqx.Module):
    """The parts whose share is exactly 0 throughout a level.

    Attributes:
        indicators: For each such level of the row-level terms, the coefficients that give 1 inside it and 0 outside:
            those of the design's columns, and then those of each absorbed factor's levels.
        parts: The parts that are pinned in each of those levels.
        absorbed: The same for every level of each absorbed factor.
    """

    indicators: Fixed
    parts: Bool[Values, "L D"]
    absorbed: tuple[Bool[Values, "levels D"], ...]

    def __call__(self, rows: Rows) -> Bool[Values, "D ..."]:
        xp = namespace(rows.x, self.parts)
        pinned = self.parts.T.astype(float) @ self.inside(rows).astype(float) > 0
        for i, parts in enumerate(self.absorbed):
            pinned = pinned | xp.take(parts, rows.levels[i], 0).T
        return pinned

    def inside(self, rows: Rows) -> Bool[Values, "L ..."]:
        """Whether the rows are in each level of the row-level terms."""
        xp, (dense, *effects) = namespace(rows.x, self.parts), self.indicators.value
        return dense @ rows.x + sum(xp.take(a, rows.levels[i], 1) for i, a in enumerate(effects)) > 1e-6


def _role(name: str) -> Any:
    """A property that gives the predictor in a role, or `None`."""
    return property(lambda model: model.sequence[model.roles.index(name)] if name in model.roles else None)


class Model(Record):
    """Predictors with a link: `fit.model` where there are by-part terms, absorbed effects or pinned parts.

    It maps a design row to log shares, with -inf for a part that is pinned or not available. The row holds the
    row-level columns, then each by-part column's value for every part, then the number of each absorbed factor's level,
    then any offset. For an outcome it gives the log odds, the log of the expected count or the log relative hazard.
    The predictors are `dense`, `by_part`, `between`, `dissimilarity`, `dispersion` and `absorbed`, or `None`.

    >>> from jaxcoda.models import Softmax
    >>> model = Model(Softmax(), Dense(np.log([[2.0, 1.0]])), absorbed=Absorbed((np.log([[1.0, 1.0], [1.0, 6.0]]),)))
    >>> print(np.exp(model(np.array([1.0, 1]))))
    [0.25 0.75]
    """

    link: Link = eqx.field(static=True)
    roles: tuple[str, ...] = eqx.field(static=True)
    sequence: tuple[Predictor, ...]
    pins: Pins | None

    dense: ClassVar[Dense] = _role("dense")
    by_part: ClassVar[ByPart | MaybeNone] = _role("by_part")
    between: ClassVar[Dense | MaybeNone] = _role("between")
    dissimilarity: ClassVar[Constant | MaybeNone] = _role("dissimilarity")
    dispersion: ClassVar[Dense | MaybeNone] = _role("dispersion")
    absorbed: ClassVar[Absorbed | MaybeNone] = _role("absorbed")

    def __init__(
        self, link: Link, *first: Predictor | None, pins: Pins | None = None, **named: Predictor | None
    ) -> None:
        """Predictors are given in the order of `ROLES`, or by role."""
        vars(self).update(link=link, pins=pins, **_in_order(dict(zip(ROLES, first, strict=False)) | named))

    def replace(self, **changes: Predictor | Link | Pins | None) -> Self:  # type: ignore[override]
        """A copy with another link, other pins, or other predictors in some roles. `None` empties a role."""
        fields = {name: changes.pop(name) for name in ("link", "pins") if name in changes}
        return Record.replace(self, **fields, **_in_order(dict(zip(self.roles, self.sequence, strict=True)) | changes))

    def predictors(self) -> Iterator[tuple[str, str, Predictor]]:
        """Each predictor, after its role and the field of `Eta` to which it adds."""
        return ((role, ROLES[role], predictor) for role, predictor in zip(self.roles, self.sequence, strict=True))

    def eta(self, rows: Rows) -> Eta:
        sums: dict[str, Values] = {}
        for _, target, predictor in self.predictors():
            sums[target] = predictor(rows) if target not in sums else sums[target] + predictor(rows)
        return Eta(**sums, offset=rows.offset)

    def backward(self, rows: Rows, scores: Eta) -> Self:
        """The gradient in the parameters, from that in eta."""
        return self.replace(**{role: p.backward(rows, getattr(scores, to)) for role, to, p in self.predictors()})

    def diagonal(self, rows: Rows, weights: Eta) -> Self:
        """About the diagonal of the Hessian, from the curvature of each cell of eta."""
        return self.replace(**{role: p.diagonal(rows, getattr(weights, to)) for role, to, p in self.predictors()})

    def preconditioner(self, rows: Rows, weights: Eta) -> Callable[[Array], Array]:
        """An approximate inverse Hessian that has one block for each predictor."""
        blocks = [p.preconditioner(rows, getattr(weights, target)) for _, target, p in self.predictors()]
        ends = np.cumsum([0, *map(count, self.sequence)])
        return lambda vector: flatten([block(vector[ends[i] : ends[i + 1]]) for i, block in enumerate(blocks)])

    def restore(self, conditionings: Mapping[str, object]) -> Self:
        """The model for the raw columns, given how each field of `Rows` was conditioned."""
        raw, taken = {}, Taken()
        # By-part columns gave to the row-level terms, and both to the absorbed effects.
        for role, target, predictor in sorted(self.predictors(), key=lambda entry: entry[1] != "utility"):
            conditioning = conditionings.get(predictor.source)
            if target in ("logits", "utility"):
                raw[role], taken = predictor.restore(conditioning, taken)
            else:
                raw[role], _ = predictor.restore(conditioning, Taken())
        return self.replace(**raw)

    def to_columns(self, parts: int) -> Columns:
        """The predictors' columns under a penalty side by side, each filled up with zeros to a row for every part."""
        pieces = [predictor.to_columns() for predictor in self.sequence] or [np.zeros((parts, 0))]
        xp = namespace(*pieces)
        return xp.hstack([xp.pad(piece, ((0, parts - len(piece)), (0, 0))) for piece in pieces])

    def from_columns(self, columns: Columns) -> Self:
        """The inverse of `to_columns`. Leading axes become those of the coefficients."""
        found, start = {}, 0
        for role, _, predictor in self.predictors():
            found[role], width = predictor.from_columns(columns[..., start:])
            start += width
        return self.replace(**found)

    def fitted(self, rows: Rows) -> Float[Values, "D ..."]:
        """Log shares, or a scalar response's mean."""
        available = rows.available
        if self.pins is not None:
            available = ~self.pins(rows) if available is None else available & ~self.pins(rows)
        return self.link(self.replace(dispersion=None).eta(rows), available)

    def unpinned(self, rows: Rows) -> Float[Values, "D ..."]:
        """`fitted`, with a pinned part's log odds against the others as its coefficients' stand-ins give them."""
        logits, fitted = self.replace(dispersion=None).eta(rows).linear, self.fitted(rows)
        xp = namespace(logits)
        return logits - xp.where(xp.isneginf(fitted), -xp.inf, logits - fitted).max(axis=0)

    def mean(self, row: Float[Values, "c ..."], available: Bool[Values, "D ..."] | None) -> Float[Values, "D ..."]:
        """The shares at a design row, or a scalar response's mean."""
        return self.link.mean(self(row, available))

    @property
    def plain(self) -> bool:
        """Whether it has only row-level terms, and no pins."""
        return self.by_part is None and self.absorbed is None and self.pins is None

    def on_basis(self, basis: Float[Values, "m c"]) -> Self:
        """The model that gives at row-level columns z what this one gives at `z @ basis`."""
        dense, between, pins = self.dense, self.between, self.pins
        own = basis[:, : len(dense.coef)]
        dense = dense.replace(coef=own @ dense.coef)
        if pins is not None:
            indicators, *effects = pins.indicators.value
            pins = dataclasses.replace(pins, indicators=Fixed((indicators @ own.T, *effects)))
        if between is not None:
            between = between.replace(coef=basis[:, -len(between.coef) :] @ between.coef, source="x")
        return self.replace(dense=dense, between=between, dispersion=None, pins=pins)

    def split(self, row: Float[Values, "c ..."], available: Bool[Values, "D ..."] | None = None) -> Rows:
        """A design row, or several on the last axis, as `Rows`."""
        readers, fields, start = {p.source: p for p in reversed(self.sequence)}, {}, 0
        for source in filter(readers.__contains__, ("x", "between", "by_part", "levels")):
            fields[source], width = readers[source].read(row[start:])
            start += width
        return Rows(
            y=None, weights=None, available=available, offset=row[start] if len(row) > start else None, **fields
        )

    def __call__(self, row: Float[Values, "c ..."] | tuple, available: Bool[Values, "D ..."] | None = None) -> Values:
        """`fitted` for a design row, given alone or as the pair `(row, available)`."""
        with array_settings():
            return self(*row) if isinstance(row, tuple) else self.fitted(self.split(row, available))


def _in_order(given: Mapping[str, object]) -> dict[str, tuple]:
    """The fields `roles` and `sequence` of a model with these predictors."""
    if unknown := given.keys() - ROLES.keys():
        raise TypeError(f"A model has no role {min(unknown)!r}.")
    roles = tuple(role for role in ROLES if given.get(role) is not None)
    return {"roles": roles, "sequence": tuple(given[role] for role in roles)}
