"""`Predictor`: a linear map from coefficients to eta, with equations on the first axis and rows on the last."""

import abc
from collections.abc import Callable
from typing import NamedTuple, Self

from jaxtyping import Array, Float

from jaxcoda.runtime.parameters import Record, count, flatten, unflatten
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values, namespace

Cells = Float[Values, "E n"]
Columns = Float[Values, "... E c"]


class Taken(NamedTuple):
    """What conditioning moved into the row-level terms and the absorbed effects, which the way back takes out again."""

    coef: Float[Values, "... k D"] = 0.0
    effects: Float[Values, "... L D"] = 0.0


class Predictor(Record):
    """Its coefficients are its floating-point fields, of NumPy or JAX. They may have leading axes, which eta keeps."""

    source = ""
    """The field of `Rows` that it reads, if any."""

    @abc.abstractmethod
    def __call__(self, rows: Rows) -> Cells:
        """Eta."""

    @abc.abstractmethod
    def backward(self, rows: Rows, scores: Cells) -> Self:
        """The gradient in the coefficients, from that in eta."""

    @abc.abstractmethod
    def saved(self, name: str) -> dict[str, Values]:
        """Its coefficients as named arrays that depend on no reference part."""

    @abc.abstractmethod
    def loaded(self, name: str, arrays: dict[str, Values]) -> Self:
        """The inverse of `saved`."""

    def row_scores(self, rows: Rows, scores: Cells) -> Float[Values, "P n"]:
        """Each row's term of `backward`, flattened."""
        raise NotImplementedError

    def read(self, row: Float[Values, "c ..."]) -> tuple[Values, int]:
        """Its field of `Rows` from the start of a design row, and how many entries that takes."""
        raise NotImplementedError

    def restore(self, conditioning: object, taken: Taken) -> tuple[Self, Taken]:
        """The coefficients for the raw columns; and `taken`, with what its own columns gave to the others."""
        return self, taken

    def diagonal(self, rows: Rows, weights: Cells) -> Self:
        """About the diagonal of the Hessian, from the curvature of each cell. The default is for columns of 0 and 1."""
        return self.backward(rows, weights)

    def preconditioner(self, rows: Rows, weights: Cells) -> Callable[[Array], Array]:
        """An approximate inverse of its block of the Hessian, from the curvature of each cell."""
        scale = reciprocal(flatten(self.diagonal(rows, weights)))
        return lambda gradient: scale * gradient

    def to_columns(self) -> Columns:
        """Its coefficients as a penalty lays them out: a column is a group. By default each is a group of its own."""
        return flatten(self)[None]

    def from_columns(self, columns: Columns) -> tuple[Self, int]:
        """The inverse of `to_columns`, from the first rows and columns; and how many columns that takes."""
        return unflatten(self, columns[..., 0, : count(self)]), count(self)


def reciprocal(a: Values) -> Values:
    """1 / a, and 0 where there is no curvature."""
    xp = namespace(a)
    return xp.where(a > 0, 1 / xp.where(a > 0, a, 1), 0)
