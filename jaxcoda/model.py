"""`Model`: predictors and a link, which meet at eta."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import equinox as eqx
from jaxtyping import Bool, Float

from jaxcoda.links import Eta, Link
from jaxcoda.parameters import Fixed, Record
from jaxcoda.predictors import Absorbed, ByPart, Constant, Dense, Predictor
from jaxcoda.rows import Rows
from jaxcoda.special import MaybeNone, Values, namespace

_FEEDS = {
    "dense": "logits",
    "by_part": "utility",
    "between": "between",
    "dissimilarity": "dissimilarity",
    "dispersion": "dispersion",
    "absorbed": "logits",
}
"""The field of `Eta` to which each predictor adds."""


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
        dense, *effects = self.indicators.value
        inside = dense @ rows.x + sum(xp.take(a, rows.levels[i], 1) for i, a in enumerate(effects)) > 1e-6
        pinned = self.parts.T.astype(float) @ inside.astype(float) > 0
        for i, parts in enumerate(self.absorbed):
            pinned = pinned | xp.take(parts, rows.levels[i], 0).T
        return pinned


class Model(Record):
    """A fitted model, or the template of one. Its parameters are in the order of its fields.

    Attributes:
        link: From eta to the fitted response.
        dense: The row-level terms: within nests, if there are any.
        by_part: The terms with one value for each part.
        between: The choice between nests.
        dissimilarity: The nests' lambdas.
        dispersion: The loss's own parameters, as a `Dense` or a `Constant`.
        absorbed: The effects of absorbed factors, which no table lists.
        pins: Where a share is held at 0, for rows whose `available` does not say so already.
    """

    link: Link = eqx.field(static=True)
    dense: Dense
    by_part: ByPart | MaybeNone = None
    between: Dense | None = None
    dissimilarity: Constant | MaybeNone = None
    dispersion: Any = None
    absorbed: Absorbed | None = None
    pins: Pins | None = None

    def predictors(self) -> Iterator[tuple[str, str, Predictor]]:
        """Each predictor, after its own name and that of the field of `Eta` that it feeds."""
        for name, target in _FEEDS.items():
            if (predictor := getattr(self, name)) is not None:
                yield name, target, predictor

    def eta(self, rows: Rows) -> Eta:
        sums: dict[str, Any] = {}
        for _, target, predictor in self.predictors():
            sums[target] = predictor(rows) if target not in sums else sums[target] + predictor(rows)
        return Eta(**sums)

    def backward(self, rows: Rows, slopes: Eta) -> Self:
        """The gradient in the parameters, from that in eta."""
        return self.replace(
            **{name: p.backward(rows, getattr(slopes, target)) for name, target, p in self.predictors()}
        )

    def fitted(self, rows: Rows) -> Float[Values, "D ..."]:
        """Log shares, or a scalar response's mean."""
        available = rows.available
        if self.pins is not None:
            available = ~self.pins(rows) if available is None else available & ~self.pins(rows)
        return self.link(self.replace(dispersion=None).eta(rows), available)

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
        """A design row, or several on the last axis: the row-level columns, then by-part cells, then level numbers."""
        fields: dict[str, Any] = {}
        stop = self.dense.coef.shape[-2]
        x = row[:stop]
        if self.between is not None and self.between.source == "between":
            fields["between"] = row[stop : (stop := stop + self.between.coef.shape[-2])]
        if self.by_part is not None:
            q, D = len(self.by_part.shared) + len(self.by_part.each), self.by_part.each.shape[1]
            cells = row[stop : (stop := stop + q * D)].reshape(q, D, *row.shape[1:])
            fields["by_part"] = cells[self.by_part.order]
        if self.absorbed is not None:
            fields["levels"] = row[stop:].astype(int)
        return Rows(x, None, None, available, **fields)

    def __call__(self, row: Float[Values, "c ..."], available: Bool[Values, "D ..."] | None = None) -> Values:
        """`fitted` for a design row."""
        return self.fitted(self.split(row, available))
