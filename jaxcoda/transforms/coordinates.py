"""The simplex's maps on labeled tables: checked, in float64, and with labels kept."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda import simplex
from jaxcoda.design.compositions import check_amounts, check_whole, coordinates, locate
from jaxcoda.design.frames import as_frame, as_names, missing_cells, missing_rows, number_block, numbers, select
from jaxcoda.design.nests import nest_positions
from jaxcoda.errors import DataError, listing, unknown
from jaxcoda.models import membership
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.rows import padded_size
from jaxcoda.runtime.threads import quiet_blas
from jaxcoda.transforms.censored import Normal
from jaxcoda.transforms.limits import BelowLimit
from jaxcoda.transforms.replacement import ZeroReplacement


def closure(frame: Any) -> Any:
    """Rescale each row to sum to 1. Here and in the other maps of tables, a row with a missing cell becomes NaN.

    >>> closure(pd.DataFrame({"a": [1], "b": [3]})).loc[0].tolist()
    [0.25, 0.75]
    """
    table = _Table(frame)
    return table.give(_run(simplex.closure, table.amounts(whole=True)))


def clr(frame: Any) -> Any:
    """Centered log-ratios."""
    table = _Table(frame)
    return table.give(_run(simplex.clr, table.amounts(positive=True, whole=True)))


def alr(frame: Any, reference: str | int | None = None) -> Any:
    """Log-ratios to the part `reference`, a name or a position; by default the last. Columns keep their names."""
    table = _Table(frame)
    at = table.position(reference)
    return table.give(_run(simplex.alr, table.amounts(positive=True), reference=at), table.columns.delete(at))


def ilr(frame: Any, basis: Any = None) -> Any:
    """Isometric log-ratios, as columns `ilr1`, `ilr2`, ... `basis` is D x (D - 1); by default Helmert's.

    A labeled basis is matched to the parts by its row labels, and names the columns.
    """
    table = _Table(frame)
    names, basis = coordinates(list(map(str, table.parts)), "ilr", None, basis)
    return table.give(_run(simplex.ilr, table.amounts(positive=True, whole=True), basis=basis), names)


def clr_inv(frame: Any) -> Any:
    """Shares from centered log-ratios."""
    table = _Table(frame)
    return table.give(_run(simplex.clr_inv, table.values))


def alr_inv(frame: Any, reference: str | int | None = None, parts: Sequence[str] | None = None) -> Any:
    """Shares from additive log-ratios.

    `reference` is the name or position of the part that `alr` divided by. It comes last, under the name
    "reference" if it has none, unless a position or `parts` (all D names, in order) places it.
    """
    table = _Table(frame)
    D = len(table.parts) + 1
    parts = None if parts is None else _part_names(parts, [None] * D)
    if reference is None and parts is not None and len(lacking := set(parts) - set(table.parts)) == 1:
        reference = lacking.pop()
    if isinstance(reference, str) or reference is None:
        if parts is not None and reference is not None and reference not in parts:
            raise unknown("reference part", reference, parts)
        at = D - 1 if parts is None or reference is None else list(parts).index(reference)
    else:
        at = _within(reference, D)
    names = table.columns.astype(object).insert(at, reference if isinstance(reference, str) else "reference")
    names = _part_names(parts, list(names))
    return table.give(_run(simplex.alr_inv, table.ordered(names[:at] + names[at + 1 :]), reference=at), names)


def ilr_inv(frame: Any, basis: Any = None, parts: Sequence[str] | None = None) -> Any:
    """Shares from isometric log-ratios, under the names `parts`; by default `part1`, `part2`, ..."""
    table = _Table(frame)
    default = [f"part{j}" for j in range(1, len(table.parts) + 2)]
    names = _part_names(basis.index if parts is None and isinstance(basis, pd.DataFrame) else parts, default)
    columns, basis = coordinates(list(map(str, names)), "ilr", None, basis)
    return table.give(_run(simplex.ilr_inv, table.ordered(columns), basis=basis), names)


def balances(frame: Any, signs: Any) -> Any:
    """Named balances: sqrt(r s / (r + s)) log(g(numerator) / g(denominator)), for geometric means of r and s parts.

    `signs` is a table of +1, -1 and 0, with the parts as row labels and a column for each balance; or it maps each
    balance's name to its numerator's parts and its denominator's. Other columns of `frame` are ignored.

    >>> balances(pd.DataFrame({"a": [4], "b": [1]}), {"ab": (["a"], ["b"])}).round(2).loc[0].to_dict()
    {'ab': 0.98}
    """
    whole = as_frame(frame, "frame")
    signs = _sign_table(signs, whole.columns)
    table = _Table(select(whole, signs.index))
    values = _run(simplex.ilr, table.amounts(positive=True), basis=simplex.balance_contrasts(signs.to_numpy()))
    result = table.give(values, signs.columns)
    return result.iloc[0] if isinstance(frame, pd.Series) else result


def replace_zeros(
    frame: Any, *, value: Any = None, delta: float | None = None, method: str = "multiplicative", nests: Any = None
) -> Any:
    """Replace zeros, keeping shape and labels. See `ZeroReplacement` for `value`, `delta` and `method`.

    With `nests` (name -> parts) the rule works inside each nest, so that nest totals stay too.

    >>> replace_zeros(pd.DataFrame({"a": [60.0], "b": [40.0], "c": [0.0]}), value=1).round(9).loc[0].tolist()
    [59.4, 39.6, 1.0]
    """
    table = _Table(frame)
    rule = ZeroReplacement(value=value, delta=delta, method=method).for_rows(table.labels, table.complete)
    numbers = (
        None
        if nests is None
        else tuple(membership(list(nest_positions(nests, table.parts).values())).argmax(0).tolist())
    )
    return table.give(rule.apply(table.amounts(whole=method != "simple").T, table.parts, table.index, numbers).T)


@quiet_blas(0)
def impute(frame: Any, limits: Any = None) -> pd.DataFrame:
    """Fill in each zero, or cell such as "<0.05", as a value under its detection limit. Other cells stay as recorded.

    Every column is a part. A value is the exponential of its logarithm's mean, given the row's other amounts and the
    `limits`, which are as in `BelowLimit`. For a regression, give that rule to `fit`, whose errors allow for the doubt.
    A blank stays blank. The model is learned from the rows that have none.

    >>> soil = pd.DataFrame({"Cd": ["<1", 1.2, 1.9, 4.4, 7.6], "Zn": [10, 21, 39, 82, 160]})
    >>> impute(soil).Cd.round(1).tolist()
    [0.6, 1.2, 1.9, 4.4, 7.6]
    """
    whole, rule = as_frame(frame, "frame"), BelowLimit(limits)
    rule.check_names(whole.columns.tolist())
    whole, rule = rule.read(whole, whole.columns.tolist())
    table = _Table(whole)
    model = rule.for_rows(table.labels, table.complete).learn(table.amounts().T, table.parts, table.index).model
    assert model is not None
    amounts = number_block(whole, blank := missing_cells(whole), fill=1)
    check_amounts(amounts, table.parts, table.labels)
    hidden, z = amounts == 0, rule.logs(amounts, table.parts, table.labels)
    partial = np.unique(~blank[:, hidden.any(axis=0) & ~table.complete], axis=1)
    for known in (np.ones(len(z), bool), *partial.T):  # each pattern of blanks has its margin of the model
        if hidden[cells := np.ix_(known, (known != blank.T).all(axis=1) & hidden.any(axis=0))].any():
            margin = Normal(model.mean[known], model.covariance[np.ix_(known, known)])
            z[cells] = margin.expected(z[cells], hidden[cells])
    return pd.DataFrame(np.where(blank, np.nan, np.where(hidden, np.exp(z), amounts)).T, table.labels, table.columns)


class _Table:
    """A frame, a Series (one row) or an array with parts last, read as numbers."""

    def __init__(self, given: Any) -> None:
        self.given = given
        self.shape = (
            _rectangular(given).shape
            if isinstance(given, np.ndarray | list | tuple) or hasattr(given, "__array_namespace__")
            else None
        )
        if self.shape is not None and not (self.shape and self.shape[-1]):
            raise DataError("An array needs its parts on the last axis.")
        frame = as_frame(
            given if self.shape is None else pd.DataFrame(np.reshape(np.asarray(given), (-1, self.shape[-1]))), "frame"
        )
        frame = select(frame, frame.columns)
        self.columns = (
            given.columns
            if isinstance(given, pd.DataFrame)
            else given.index
            if isinstance(given, pd.Series)
            else frame.columns
        )
        self.parts, self.labels, self.complete = list(frame.columns), frame.index, ~missing_rows(frame)
        if not self.parts:
            raise DataError("The table has no columns.")
        frame = frame[self.complete]
        self.index = frame.index
        self.values = np.stack(
            [numbers(column, " Pass only the parts' columns.") for _, column in frame.items()], axis=1
        )

    def amounts(self, positive: bool = False, whole: bool = False) -> np.ndarray:
        """The checked values. Labeled parts that are taken as a `whole` must add up to one."""
        if len(self.parts) < 2:
            raise DataError("A composition needs at least two parts.")
        check_amounts(self.values.T, self.parts, self.index)
        if whole and self.shape is None:
            check_whole(self.values.T, self.parts, " If they are apart all the same, pass an array.")
        if positive and not self.values.all():
            where = locate(self.values.T == 0, self.parts, self.index)
            raise DataError(f"Log-ratios need positive parts, but there are zeros: {where}. Use replace_zeros first.")
        return self.values

    def ordered(self, names: Sequence[str]) -> np.ndarray:
        """The values in the order of `names`, if these are the columns' own; otherwise as they stand."""
        return self.values[:, pd.Index(self.parts).get_indexer(names)] if set(names) == set(self.parts) else self.values

    def position(self, reference: Any) -> int:
        if isinstance(reference, str):
            if reference not in self.parts:
                raise unknown("reference part", reference, self.parts)
            return self.parts.index(reference)
        return _within(-1 if reference is None else reference, len(self.parts))

    def give(self, values: np.ndarray, columns: Any = None) -> Any:
        """Values for the complete rows, in the form in which the table was given."""
        columns = self.columns if columns is None else columns
        out = np.full((len(self.labels), values.shape[1]), np.nan)
        out[self.complete] = values
        if self.shape is not None:
            return out.reshape(*self.shape[:-1], out.shape[1])
        return (
            pd.Series(out[0], columns, name=self.given.name)
            if isinstance(self.given, pd.Series)
            else pd.DataFrame(out, self.labels, columns)
        )


def _sign_table(signs: Any, columns: pd.Index) -> pd.DataFrame:
    """Checked signs, parts by balances, for the parts that some balance has."""
    if isinstance(signs, Mapping):
        signs = pd.DataFrame({name: _sides(name, sides) for name, sides in signs.items()})
    if not isinstance(signs, pd.DataFrame) or signs.empty:
        raise DataError("`signs` is a pandas table of parts by balances, or {'name': (['a', 'b'], ['c'])}.")
    if not signs.index.astype(str).isin(columns).any() and signs.columns.astype(str).isin(columns).any():
        signs = signs.T
    signs = signs.rename(index=str).fillna(0)
    if signs.index.has_duplicates:
        raise DataError(f"`signs` has two rows for {listing(map(repr, signs.index[signs.index.duplicated()]))}.")
    for name, column in signs.items():
        if set(column) - {0} != {1, -1}:
            raise DataError(f"Balance {name!r} needs parts marked +1 and parts marked -1, with 0 for the others.")
    return signs[(signs != 0).any(axis=1)].astype(float)


def _sides(name: Any, sides: Any) -> pd.Series:
    if not isinstance(sides, list | tuple) or len(sides) != 2:
        raise DataError(f"Balance {name!r} needs its numerator's parts and its denominator's: (['a', 'b'], ['c']).")
    above, below = (as_names(side, f"Each side of balance {name!r}") for side in sides)
    signs = pd.Series([1] * len(above) + [-1] * len(below), [*above, *below], float)
    if signs.index.has_duplicates:
        raise DataError(f"Balance {name!r} names {listing(map(repr, signs.index[signs.index.duplicated()]))} twice.")
    return signs


def _rectangular(given: Any) -> np.ndarray:
    try:
        return np.asarray(given)
    except ValueError as error:
        raise DataError("The rows must all have one length: one number for each part.") from error


def _run(fn: Callable[..., Any], values: np.ndarray, **options: Any) -> np.ndarray:
    n = len(values)
    return _mapped(fn, np.pad(values, ((0, padded_size(n) - n), (0, 0)), constant_values=1), **options)[:n]


@host_jit(static_argnames=("fn", "reference"))
def _mapped(fn: Callable[..., Any], values: Any, **options: Any) -> Any:
    return fn(values, **options)


def _within(position: Any, D: int) -> int:
    if not (isinstance(position, int | np.integer) and -D <= position < D):
        raise DataError(f"`reference` is a part's name, or a position among {D} parts; not {position!r}.")
    return int(position) % D


def _part_names(parts: Any, default: list[Any]) -> list[Any]:
    if parts is not None and (count := len(as_names(parts, "`parts`"))) != len(default):
        raise DataError(f"`parts` needs {len(default)} names, not {count}.")
    return default if parts is None else list(parts)
