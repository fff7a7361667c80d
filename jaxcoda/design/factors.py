"""The factors of a formula: each is learned on the data fitted, and then encodes any rows the same way."""

import contextlib
import datetime
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from jaxcoda.design.expressions import FORMAT_1, Encoded, Variables, as_columns, evaluate, stateful_calls
from jaxcoda.design.formula import ALIAS, Names
from jaxcoda.design.frames import is_number
from jaxcoda.design.operations import AFFINE, Marked
from jaxcoda.errors import DataError, in_rows, listing

MAX_LEVELS = 5000
"""The most levels of one factor: the design is dense, and each level adds a column."""


@dataclass(eq=False)
class Factor:
    """One factor of a term.

    Attributes:
        expression: Its text, in aliases.
        label: Its name for users.
        state: What formulaic's transforms stored, by the text of each call.
        ranges: The least and greatest argument of each transform without knots in the rows fitted, by the same text.
    """

    expression: str
    label: str
    state: dict[str, Any] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict, kw_only=True)

    @property
    def spanning(self) -> bool:
        """Whether its columns sum to a constant, so that one must go beside an intercept."""
        return False

    def names(self, reduced: bool) -> list[str]:
        raise NotImplementedError

    def encode(self, variables: Variables, index: pd.Index, reduced: bool) -> Encoded:
        raise NotImplementedError

    def evaluate(self, variables: Variables, index: pd.Index) -> Any:
        try:
            return evaluate(self.expression, self.label, variables, self.state)
        except DataError:
            self._check_bounds(variables, index)
            raise

    @contextlib.contextmanager
    def _as_fitted(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except (TypeError, ValueError) as error:
            raise DataError(
                f"{self.label} does not give the kind of values that it gave in the fit: {error}"
            ) from error

    def _check_bounds(self, variables: Variables, index: pd.Index) -> None:
        """Name the rows that lie outside the range of a spline."""
        for call, argument in reversed(stateful_calls(self.expression)):
            state = self.state.get(call, {})
            if "knots" in state:
                low, high = state["lower_bound"], state["upper_bound"]
                x = as_columns(evaluate(argument, self.label, variables, self.state))[0]
                try:
                    evaluate(call, self.label, variables, self.state)
                except DataError as error:
                    if (outside := (x < low) | (x > high)).any():
                        raise DataError(
                            f"{self.label} was fitted from {low:.10g} to {high:.10g}, and cannot take "
                            f"{listing(f'{value:.10g}' for value in x[outside])} {in_rows(index[outside])}. Drop those "
                            'rows, or fit with extrapolation="extend" or "clip" in the spline, or with a wider '
                            "lower_bound= and upper_bound=."
                        ) from error


@dataclass(eq=False)
class Composition(Factor):
    """A covariate composition, which enters through its clr coordinates."""

    parts: tuple[str, ...] = ()

    def names(self, reduced: bool) -> list[str]:
        return [f"{self.label}[{part}]" for part in self.parts]

    def encode(self, variables: Variables, index: pd.Index, reduced: bool) -> Encoded:
        logs = np.log(variables[self.expression])
        return logs - logs.mean(axis=0)


@dataclass(eq=False)
class Numeric(Factor):
    """One number per row, or several (`fields`), as from a spline."""

    fields: tuple[Any, ...] | None = None
    spans: bool = False
    two_valued: bool = False

    @property
    def spanning(self) -> bool:
        return self.spans

    def names(self, reduced: bool) -> list[str]:
        return ([self.label] if self.fields is None else [f"{self.label}[{name}]" for name in self.fields])[reduced:]

    def encode(self, variables: Variables, index: pd.Index, reduced: bool) -> Encoded:
        with self._as_fitted():
            values = as_columns(self.evaluate(variables, index))
            values = values.reshape(len(self.names(False)), len(index))[int(reduced) :]
        if not np.isfinite(values).all():
            raise DataError(
                f"{self.label} is not a finite number {in_rows(index[~np.isfinite(values).all(axis=0)])}. A logarithm "
                "needs positive values, a square root non-negative ones, and a divisor must not be 0. Change the term "
                "(np.log1p and np.arcsinh allow 0), or drop those rows."
            )
        return values


@dataclass(eq=False)
class Categorical(Factor):
    """A factor with `levels`, coded by formulaic's contrasts."""

    levels: tuple[Any, ...] = ()
    contrasts: Any = None
    spans: bool = True

    @property
    def spanning(self) -> bool:
        return self.spans

    def names(self, reduced: bool) -> list[str]:
        pattern = self.contrasts.get_factor_format(list(self.levels), reduced_rank=reduced)
        fields = self.contrasts.get_coding_column_names(list(self.levels), reduced_rank=reduced)
        return [pattern.format(name=self.label, field=name) for name in fields]

    def codes(self, variables: Variables, index: pd.Index) -> np.ndarray:
        """Each row's position among the levels."""
        with self._as_fitted():
            found, distinct = pd.factorize(_level_values(self.evaluate(variables, index)), use_na_sentinel=False)
            found = found.reshape(len(index))
        positions = {level: i for i, level in enumerate(self.levels)}
        return level_numbers(self.label, positions, found, distinct.tolist(), index)

    def encode(self, variables: Variables, index: pd.Index, reduced: bool) -> Encoded:
        coding = np.asarray(self.contrasts.get_coding_matrix(list(self.levels), reduced_rank=reduced), float)
        return np.ascontiguousarray(coding.T)[:, self.codes(variables, index)]


def level_numbers(
    label: str, positions: Mapping[Any, int], found: np.ndarray, distinct: Sequence[Any], index: pd.Index
) -> np.ndarray:
    """The `positions` of rows whose values are `distinct[found]`. A level that has none is named in an error."""
    numbers = [positions.get(level, -1) for level in distinct]
    if -1 in numbers:
        dates = {as_date(level, level): number for level, number in positions.items()}
        like = next(iter(positions), None)
        numbers = [
            dates.get(as_date(level, like), -1) if n < 0 else n for level, n in zip(distinct, numbers, strict=True)
        ]
    if (unseen := (codes := np.array(numbers, int)[found]) < 0).any():
        raise DataError(
            f"{label} has level {listing(repr(level) for level, n in zip(distinct, numbers, strict=True) if n < 0)} "
            f"{in_rows(index[unseen])}, which the fit does not know. Use one of: "
            f"{listing(map(repr, positions), 15)}; or drop those rows."
        )
    return codes


def as_date(value: Any, like: Any) -> Any:
    """A value in one form, if the level `like` is a date: a file gives it as ISO text, or without its time zone."""
    if isinstance(like, tuple) and isinstance(value, tuple) and len(like) == len(value):
        return tuple(map(as_date, value, like))
    with contextlib.suppress(ValueError):  # what is no date stays as it is
        if isinstance(like, datetime.date | pd.Period) and isinstance(value, str | datetime.date):
            date = pd.to_datetime(value, format="ISO8601")
            if isinstance(like, pd.Period):
                return str(date.to_period(like.freq))
            return date if date.tz else date.tz_localize(getattr(like, "tzinfo", None))
    return str(value) if isinstance(value, pd.Period) else value


def learn_factor(names: Names, expression: str, variables: Variables, n: int) -> Factor:
    """The numeric or categorical factor that an expression gives on the data fitted."""
    label, state = names.show(expression), new_state(names)
    value = evaluate(expression, label, variables, state)
    categorical = isinstance(value, Marked) or not _is_numeric(value)
    factor = (
        _categorical(expression, label, state, value, n)
        if categorical
        else _numeric(expression, label, state, value, n)
    )
    if not ALIAS.fullmatch(expression):
        _check_by_row(factor, variables, value, n)
        for call, argument in stateful_calls(expression):
            if call.startswith((*AFFINE, "poly")):
                seen = as_columns(evaluate(argument, label, variables, state))
                factor.ranges[call] = (float(seen.min()), float(seen.max()))
    return factor


def new_state(names: Names) -> dict[str, Any]:
    """The state of a factor that has learned nothing yet."""
    return {FORMAT_1: True} if names.format_1 else {}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, FactorValues):
        return value.__formulaic_metadata__.kind.value != "categorical"
    if isinstance(value, pd.Series | pd.Categorical):
        return is_number(value)
    return isinstance(value, dict) or np.asarray(value).dtype.kind in "biuf"


def _numeric(expression: str, label: str, state: dict[str, Any], value: Any, n: int) -> Numeric:
    columns, metadata = as_columns(value), getattr(value, "__formulaic_metadata__", None)
    if columns.shape[1:] != (n,):
        raise _reads_other_rows(label)
    if isinstance(value, dict):
        fields: Any = tuple(value)
    else:
        fields = (getattr(metadata, "column_names", None) or tuple(range(len(columns)))) if np.ndim(value) > 1 else None
    two_valued = fields is None and len(set(columns[0, :8])) <= 2 and len(np.unique(columns)) == 2
    # An unconstrained cubic spline sums to 1, though formulaic does not say so.
    cubic = expression.startswith(("cr(", "cs(", "cc(")) and len(columns) > 1 and np.allclose(columns.sum(axis=0), 1)
    return Numeric(expression, label, state, fields, bool(cubic or (metadata and metadata.spans_intercept)), two_valued)


def _categorical(expression: str, label: str, state: dict[str, Any], value: Any, n: int) -> Categorical:
    if isinstance(value, FactorValues):
        raise DataError(f"{label} is not supported. Write C(column) for a factor.")
    marked, values = value if isinstance(value, Marked) else Marked(value), _level_values(value)
    if len(values) != n:
        raise _reads_other_rows(label)
    present = pd.Categorical(values).remove_unused_categories().categories.tolist()
    levels = tuple(present if marked.levels is None else marked.levels)
    if len(levels) > MAX_LEVELS:
        raise DataError(
            f"{label} has {len(levels):,} levels, and the limit is {MAX_LEVELS:,}: more would not fit in memory. If it "
            "labels rows, leave it out; otherwise absorb it, as in 'y ~ x | unit', or merge levels."
        )
    if len(levels) < 2:
        raise DataError(f"{label} has the one level {listing(map(repr, levels))} in these rows. Leave it out.")
    contrasts = TreatmentContrasts() if marked.contrasts is None else marked.contrasts
    try:
        contrasts = contrasts() if isinstance(contrasts, type) else contrasts
        contrasts = contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)
        contrasts.get_coding_column_names(list(levels))
    except (ValueError, TypeError) as error:
        raise DataError(f"Cannot code {label}: {error} Its levels are: {listing(map(repr, levels), 15)}.") from error
    return Categorical(expression, label, state, levels, contrasts, bool(marked.spans_intercept))


def _level_values(value: Any) -> pd.Series:
    return pd.Series(value.data if isinstance(value, Marked) else value)


def _check_by_row(factor: Factor, variables: Variables, value: Any, n: int) -> None:
    """Refuse an expression whose value on a row alone differs from its value among all the rows."""
    if factor.expression.count("(") == 1 and factor.expression.startswith(("log(", "sqrt(", "exp(")):
        return
    categorical = isinstance(factor, Categorical)
    whole = _level_values(value).to_numpy(object)[None] if categorical else as_columns(value)
    order = pd.factorize(whole[0])[0] if categorical else np.nan_to_num(whole[0])
    used = {alias: variables[alias] for alias in ALIAS.findall(factor.expression) if alias in variables}
    for row in {int(order.argmin()), int(order.argmax()), n // 2, n - 1}:
        single = {alias: column.iloc[[row]].reset_index(drop=True) for alias, column in used.items()}
        try:
            alone = evaluate(factor.expression, factor.label, single, factor.state)
            if categorical:
                same = _level_values(alone).tolist() == [whole[0, row]]
            else:
                same = np.allclose(as_columns(alone)[:, 0], whole[:, row], rtol=1e-9, atol=1e-300, equal_nan=True)
        except DataError:
            same = False
        if not same:
            raise _reads_other_rows(factor.label)


def _reads_other_rows(label: str) -> DataError:
    return DataError(
        f"{label} reads other rows, so it would mean something else on new data. Use center(x) or scale(x), which "
        "remember the data fitted, or compute it as a column first."
    )
