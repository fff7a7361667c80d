"""Coefficient tables. Each is a linear function of the parameters, so its errors need no compiled code."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcoda.design.compositions import coordinates
from jaxcoda.design.factors import Composition
from jaxcoda.design.matrix import Block
from jaxcoda.errors import DataError, unknown
from jaxcoda.inference.delta import Estimates, interval
from jaxcoda.methods import Params
from jaxcoda.methods.nested import Nested
from jaxcoda.optim.rows import unflatten
from jaxcoda.results.freedom import term_df
from jaxcoda.results.uncertainty import check_level, require_errors

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit

SPACES = ("clr", "alr", "ilr", "simplex")


class Table(NamedTuple):
    """Labeled coefficients. `read` gives them as (..., terms, parts) from parameters with leading axes."""

    terms: Sequence[str]
    parts: Sequence[str]
    read: Callable[[Params], Any]
    equation: str = "mean"


def main_table(fit: "Fit") -> Table:
    """The clr coefficients, or those of a scalar response."""
    if isinstance(fit.method, Nested):
        raise DataError("A nested fit has no single coefficient matrix. See `tidy()` and `dissimilarity`.")
    response = fit._problem.response
    return Table(
        fit._problem.design.columns, response.parts, lambda p: p.model.clr if response.compositional else p.model.coef
    )


def tables(fit: "Fit") -> list[Table]:
    """The coefficients of the mean: one table, and another for a modeled total; or three for a nested fit."""
    method, design, parts = fit.method, fit._problem.design, fit._problem.response.parts
    if not isinstance(method, Nested):
        total = Table(design.columns, ["log_total"], lambda p: p.nuisance[..., None])
        return [main_table(fit), *([total] if method.models_total else [])]
    x, z = ([design.columns[i] for i in span] for span in (design.spans[0], design.spans[-1]))
    inside = [parts[j] for nest in method.nests for j in nest[:-1]]
    nests = [f"{label} nest" if label in inside else label for label in method.labels[:-1]]  # labels must be unique
    return [
        Table(x, inside, lambda p: p.model.within, "within"),
        Table(z, nests, lambda p: p.model.between, "between"),
        Table(
            ["dissimilarity"],
            [method.labels[b] for b in method.branching],
            lambda p: p.model.dissimilarity[..., None, :],
            "dissimilarity",
        ),
    ]


def labels(fit: "Fit") -> pd.MultiIndex:
    """(term, part) for each entry of `stacked`."""
    pairs = [(term, part) for table in tables(fit) for term in table.terms for part in table.parts]
    return pd.MultiIndex.from_tuples(pairs, names=["term", "part"])


def stacked(fit: "Fit", vectors: np.ndarray) -> np.ndarray:
    """All coefficients of the mean, for raw parameter vectors given one to a row."""
    params = unflatten(fit._raw, vectors)
    return np.hstack([table.read(params).reshape(len(vectors), -1) for table in tables(fit)])


def estimates(fit: "Fit", table: Table, level: float = 0.95) -> Estimates:
    spread = fit._spread
    vectors = None if spread is None else spread.root.T if spread.draws is None else spread.draws
    varied = None if vectors is None else table.read(unflatten(fit._raw, vectors))
    return interval(np.asarray(table.read(fit._raw)), varied, _spread_of(fit, table), check_level(level))


def _spread_of(fit: "Fit", table: Table) -> Any:
    return fit._spread and fit._spread._replace(df=term_df(fit, table.terms)[:, None])


def matrix_frame(table: Table, values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(np.array(values), pd.Index(table.terms, name="term"), pd.Index(table.parts, name="part"))


def covariance(fit: "Fit") -> pd.DataFrame:
    root = stacked(fit, require_errors(fit).root.T)
    return pd.DataFrame(root.T @ root, labels(fit), labels(fit))


def long_frame(fit: "Fit", table: Table, values: Estimates, null: Any = 0.0) -> pd.DataFrame:
    """The rows of `tidy()` for one table."""
    from scipy import special  # here, because it takes a tenth of a second to import

    estimate, error, low, high = (array.ravel() for array in values[:4])
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = np.where((estimate == null) & (error == 0), 0, (estimate - null) / error)
    df = np.repeat(term_df(fit, table.terms), len(table.parts))
    names = {
        "term": np.repeat(np.array(table.terms, object), len(table.parts)),
        "part": list(table.parts) * len(table.terms),
    }
    tests = {"statistic": statistic, "p_value": 2 * special.stdtr(df, -np.abs(statistic))}
    return pd.DataFrame(
        names | {"estimate": estimate, "std_error": error} | tests | {"conf_low": low, "conf_high": high}
    )


def tidy(fit: "Fit", space: str | None, reference: Any, basis: Any, level: float) -> pd.DataFrame:
    if space is not None and space not in SPACES:
        raise unknown("space", space, SPACES)
    if reference is not None and space != "alr":
        raise DataError("`reference` belongs to space='alr'.")
    if basis is not None and space != "ilr":
        raise DataError("`basis` belongs to space='ilr'.")
    if isinstance(fit.method, Nested):
        if space not in (None, "alr") or reference is not None:
            raise DataError(
                "A nested fit's coefficients are log-ratios to each nest's last part and to the last nest. Call tidy()."
            )
        frames = [long_frame(fit, t, estimates(fit, t, level)).assign(equation=t.equation) for t in tables(fit)]
        return pd.concat(frames, ignore_index=True)
    table = main_table(fit)
    if not fit._problem.response.compositional:
        frame = _scalar_tidy(fit, table, space, reference, basis, level)
    elif space == "simplex":
        frame = _on_simplex(fit, table, level)
    else:
        parts, change = coordinates(table.parts, space, reference, basis)
        table = Table(table.terms, parts, lambda p: p.model.clr @ change)
        frame = long_frame(fit, table, estimates(fit, table, level))
    totals = [long_frame(fit, total, estimates(fit, total, level)) for total in tables(fit)[1:]]
    return pd.concat([frame, *totals], ignore_index=True) if totals else frame


def precision_tidy(fit: "Fit", level: float) -> pd.DataFrame:
    design = fit._problem.precision
    if design is None:
        raise DataError(f"Only Dirichlet and ZADR fits have a precision; this one is {fit.method.name!r}.")
    table = Table(design.columns, ["log_precision"], lambda p: p.nuisance[..., None])
    return long_frame(fit, table, estimates(fit, table, level))


def _on_simplex(fit: "Fit", table: Table, level: float) -> pd.DataFrame:
    """Each row of clr coefficients as a composition. The test stays that of the clr coefficient."""

    def closed(clr: np.ndarray) -> np.ndarray:
        return np.exp(clr - np.logaddexp.reduce(clr, axis=-1, keepdims=True))

    shares, spread, varied = closed(table.read(fit._raw)), fit._spread, None
    if spread is not None and spread.draws is not None:
        varied = closed(table.read(unflatten(fit._raw, spread.draws)))
    elif spread is not None:
        moves = table.read(unflatten(fit._raw, spread.root.T))
        varied = shares * (moves - np.sum(shares * moves, axis=-1, keepdims=True))
    values = interval(shares, varied, _spread_of(fit, table), check_level(level), shares=True)
    frame = long_frame(fit, table, estimates(fit, table, level))
    return frame.assign(**{name: array.ravel() for name, array in values._asdict().items() if name != "df"})


def _scalar_tidy(fit: "Fit", table: Table, space: Any, reference: Any, basis: Any, level: float) -> pd.DataFrame:
    """For a scalar response the spaces apply to the coefficients of each covariate composition's main effect."""
    if space in (None, "clr"):
        return long_frame(fit, table, estimates(fit, table, level))
    design = fit._problem.design
    known = [part for factor in design.factors.values() for part in getattr(factor, "parts", ())]
    if reference is not None and reference not in known:
        raise unknown("reference part", reference, known)

    def block_frame(block: Block) -> pd.DataFrame:
        rows = slice(block.columns.start, block.columns.stop)
        factor = design.factors[block.factors[0][0]] if len(block.factors) == 1 else None
        terms, change = table.terms[rows], np.eye(len(block.columns))
        if isinstance(factor, Composition) and space == "simplex":
            turned = Table(table.parts, terms, lambda p: p.model.coef[..., rows, :].mT)
            return _on_simplex(fit, turned, level).assign(term=terms, part=table.parts[0])
        if isinstance(factor, Composition):
            names, basis_used = coordinates(
                factor.parts, space, reference if reference in factor.parts else None, basis
            )
            # Coefficients of coordinates change by the inverse transpose, which for alr drops the reference's.
            change = basis_used.T if space == "ilr" else change[[factor.parts.index(name) for name in names]]
            terms = [f"{factor.label}[{name}]" for name in names]
        own = Table(terms, table.parts, lambda p: change @ p.model.coef[..., rows, :])
        return long_frame(fit, own, estimates(fit, own, level))

    return pd.concat(map(block_frame, design.blocks), ignore_index=True)
