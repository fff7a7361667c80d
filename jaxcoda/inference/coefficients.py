"""Coefficient tables. Each is a linear function of the parameters, so its errors need no compiled code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcoda.design.blocks import Block
from jaxcoda.design.compositions import coordinates
from jaxcoda.design.factors import Composition
from jaxcoda.design.lines import WITHIN
from jaxcoda.design.matrix import Design
from jaxcoda.errors import DataError, check_level, unknown, warn
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.uncertainty import Mix, Uncertainty
from jaxcoda.estimation.warnings import PRECISION_HIDDEN, PRECISION_WITHIN
from jaxcoda.inference.intervals import Estimates, interval, student
from jaxcoda.inference.inverses import MAX_DENSE
from jaxcoda.inference.unpinned import Limit
from jaxcoda.inference.weak import WeakInstruments
from jaxcoda.runtime.parameters import unflatten
from jaxcoda.special import centered, softmax

SPACES = ("clr", "alr", "ilr", "simplex")
SHARED = "(all)"
"""The part of a coefficient that all parts share."""
LOG_TOTAL = "log_total"

ROUGH_PRECISION = (
    "A short panel's precision has no interval: its correction can leave a bias of a tenth or more, which more "
    "units do not shrink."
)


class Coefficients(NamedTuple):
    """Labeled coefficients.

    Attributes:
        read: Gives them as (..., terms, parts) from a model whose parameters have leading axes.
        limits: Where it is not 0, what stands in a coefficient's place: an infinity, or NaN.
        span: The design columns that the terms are, if they are any.
        relative: Whether each term's coefficients sum to 0 over the parts.
        mix: If they are all the row-level coefficients, the function of the parts that `read` applies to them.
        ratios: The function of the clr coefficients that they are.
    """

    terms: Sequence[str]
    parts: Sequence[str]
    read: Callable[[Any], np.ndarray]
    equation: str = "mean"
    limits: Any = 0.0
    span: range | None = None
    relative: bool = False
    mix: Mix | None = None
    ratios: Mix = np.asarray


def main_table(estimate: Estimate) -> Coefficients:
    """The clr coefficients, or those of a scalar response."""
    return _determined(estimate.spec.design, _main_table(estimate))


def _determined(design: Design, table: Coefficients) -> Coefficients:
    """With NaN for each term that compares with an empty cell."""
    if not (columns := design.undetermined):
        return table
    marks = np.where(np.isin(table.terms, columns), np.nan, 0)
    return table._replace(limits=table.limits + np.outer(marks, np.ones(len(table.parts))))


def _main_table(estimate: Estimate) -> Coefficients:
    spec, limits = estimate.spec, estimate.limits
    if spec.family.nests is not None:
        raise DataError("A nested fit has no single coefficient matrix. See `tidy()` and `dissimilarity`.")
    table = Coefficients(
        spec.design.columns, spec.response.parts, lambda model: model.dense.full, span=spec.design.spans[0]
    )
    if spec.response.censored:  # its intercept only centers the hazards
        span = spec.design.spans[0][1:]
        return table._replace(terms=table.terms[1:], read=lambda model: model.dense.full[..., 1:, :], span=span)
    if not spec.response.compositional:
        return table._replace(mix=np.asarray)
    finite = None if limits is None else (limits == 0) | ~(limits == 0).any(axis=1, keepdims=True)
    return table._replace(
        read=lambda model: centered(model.dense.full, finite, -1),
        limits=0.0 if limits is None else limits,
        relative=True,
        mix=lambda parts: centered(parts, axis=-1),
    )


def params_table(estimate: Estimate) -> Coefficients:
    """What `params` shows: the row-level coefficients or, in a model that has none, those that all parts share."""
    table, by_part = main_table(estimate), estimate.spec.design.by_part
    if table.terms or by_part is None:
        return table
    if any(by_part.each):
        raise DataError("Every term of this fit is by-part, so it has no matrix of clr coefficients. See `tidy()`.")
    shared = Coefficients(by_part.columns, [SHARED], lambda model: model.by_part.shared[..., None], "by_part")
    return _determined(estimate.spec.design, shared)


def by_part_tables(estimate: Estimate) -> list[Coefficients]:
    """One for each by-part column, without the parts that lack its variable."""
    design, own, found = estimate.spec.design, estimate.model.by_part, []
    if design.by_part is None:
        return []
    for block in design.by_part.blocks:
        covered = design.covered(block)
        for c in block.columns:
            each, row = design.by_part.each[c], own.order.tolist().index(c)
            parts, at = ([design.parts[j] for j in covered], covered) if each else ([SHARED], [0])
            found.append(Coefficients([design.by_part.columns[c]], parts, _by_part_reader(row, at), "by_part"))
    return [_determined(design, table) for table in found]


def tables(estimate: Estimate) -> list[Coefficients]:
    """The coefficients of the mean: row-level, by part and of any total; or a nested fit's, with its lambdas last."""
    family, design, parts = estimate.spec.family, estimate.spec.design, estimate.spec.response.parts
    if family.nests is None:
        total = Coefficients(design.columns, [LOG_TOTAL], lambda model: model.dispersion.coef, span=design.spans[0])
        return [
            main_table(estimate),
            *by_part_tables(estimate),
            *[_determined(design, total)] * family.loss.models_total,
        ]
    link: Any = family.link
    (first, x), (last, z) = ((span, [design.columns[i] for i in span]) for span in (design.spans[0], design.spans[-1]))
    inside = [parts[j] for j in link.inner_parts]
    nests = [f"{label} nest" if label in inside else label for label in family.labels[:-1]]  # labels must be unique
    lambdas = [family.labels[b] for b in link.branching]
    return [
        _determined(design, Coefficients(x, inside, lambda model: model.dense.coef, "within", span=first)),
        _determined(design, Coefficients(z, nests, lambda model: model.between.coef, "between", span=last)),
        *by_part_tables(estimate),
        Coefficients(
            ["dissimilarity"], lambdas, lambda model: model.dissimilarity.value[..., None, :], "dissimilarity"
        ),
    ]


def dissimilarity_table(estimate: Estimate) -> Coefficients | None:
    """The lambdas. Nests that a column names have one, less 1: minus the coefficient of the share in the nest."""
    if estimate.lines is None or estimate.lines.nests is None:
        return None if estimate.spec.family.nests is None else tables(estimate)[-1]
    own = [estimate.spec.design.columns.index(WITHIN)]
    return Coefficients(["dissimilarity"], [SHARED], lambda model: -model.dense.coef[..., own, :])


def dissimilarity(estimate: Estimate, errors: bool = False) -> Estimates:
    """The lambdas, of which there may be none."""
    if (table := dissimilarity_table(estimate)) is None:
        return interval(np.zeros(0), None, None, 0.95)
    values = table.read(estimate.model)[0] + (estimate.lines is not None)
    varied = variation(estimate, lambda model: table.read(model)[..., 0, :]) if errors else None
    return interval(values, varied, estimate.covariance if errors else None, 0.95)


def labels(estimate: Estimate) -> pd.MultiIndex:
    """(term, part) for each entry of `stacked`."""
    pairs = [(term, part) for table in tables(estimate) for term in table.terms for part in table.parts]
    return pd.MultiIndex.from_tuples(pairs, names=["term", "part"])


def stacked(estimate: Estimate, vectors: np.ndarray) -> np.ndarray:
    """All coefficients of the mean, for parameter vectors given one to a row, with finite stand-ins for the limits."""
    model = unflatten(estimate.model, vectors)
    return np.hstack([t.read(model).reshape(len(vectors), len(t.terms) * len(t.parts)) for t in tables(estimate)])


def stacked_limits(estimate: Estimate) -> np.ndarray:
    return np.concatenate([np.broadcast_to(t.limits, (len(t.terms), len(t.parts))).ravel() for t in tables(estimate)])


def variation(estimate: Estimate, read: Callable[[Any], np.ndarray], jointly: bool = False) -> np.ndarray | None:
    """What `interval` takes, for linear functions of the coefficients: each of one term's, unless `jointly`."""
    if (covariance := estimate.covariance) is None:
        return None
    changes = read(unflatten(estimate.model, covariance.directions(jointly)))
    return (
        changes
        if covariance.draws is None
        else np.concatenate([read(unflatten(estimate.model, covariance.draws)), changes])
    )


def estimates(estimate: Estimate, table: Coefficients, level: float = 0.95) -> Estimates:
    if table.terms and table.mix is not None and (errors := estimate.uncertainty.each_part(table.mix)) is not None:
        values = student(table.read(estimate.model), errors, check_level(level))
    else:
        varied = variation(estimate, table.read)
        values = interval(table.read(estimate.model), varied, estimate.covariance, check_level(level))
    if np.any(limits := table.limits):
        values = Estimates(values.estimate + limits, *(np.where(limits == 0, a, np.nan) for a in values[1:]))
    return _without_withheld(estimate, table, values)


def _without_withheld(estimate: Estimate, table: Coefficients, values: Estimates) -> Estimates:
    """A withheld column keeps only its estimates. Its effect on the total is the depth itself, and stands."""
    if not estimate.withheld or table.parts == [LOG_TOTAL]:
        return values
    withheld = np.isin(table.terms, list(estimate.withheld))[:, None]
    return Estimates(values.estimate, *(np.where(withheld, np.nan, a) for a in values[1:]))


def tested(estimate: Estimate, table: Coefficients, level: float = 0.95) -> tuple[Estimates, np.ndarray, np.ndarray]:
    """`estimates`, with a bound for each infinite one that has any; and their `significance`."""
    values = estimates(estimate, table, level)
    if not np.isinf(table.limits).any() or estimate.limits is None or estimate.absences is None:
        return values, *significance(estimate, table, values)
    limit = Limit.of(estimate.model, estimate.absences, np.eye(len(table.terms)))
    full, finite = estimate.model.dense.full, estimate.limits == 0
    center = np.sum(full * finite, axis=1, keepdims=True) / np.maximum(finite.sum(axis=1, keepdims=True), 1)
    limit = limit.mixed(table.ratios, main_table(estimate).limits)
    bounded, p_value = limit.apply(values, table.ratios(full - center), level)
    p_value = np.where(np.isin(table.terms, list(estimate.withheld))[:, None], np.nan, p_value)
    return _without_withheld(estimate, table, bounded), values.p_value()[0], p_value


def matrix_frame(table: Coefficients, values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(np.array(values), pd.Index(table.terms, name="term"), pd.Index(table.parts, name="part"))


def covariance(estimate: Estimate) -> pd.DataFrame:
    index, finite = labels(estimate), stacked_limits(estimate) == 0
    if len(index) > MAX_DENSE:
        raise DataError(
            f"cov_params() is limited to {MAX_DENSE:,} coefficients, not {len(index):,}. See `bse` and `tidy()`."
        )
    finite &= ~index.isin(estimate.withheld, "term") | index.isin([LOG_TOTAL], "part")
    root = np.where(finite, joint_root(estimate, lambda vectors: stacked(estimate, vectors)), np.nan)
    return pd.DataFrame(root.T @ root, index, index)


def joint_root(estimate: Estimate, read: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """A root of the covariance of linear functions of parameter vectors, scaled to their standard errors."""
    spread = estimate.require_covariance()
    changes = read(spread.directions(jointly=True))
    if spread.draws is None:
        root, error = spread.root(changes), spread.errors(changes).std_error
    else:
        draws = read(spread.draws)
        error = interval(draws[0], np.concatenate([draws, changes]), spread, 0.95).std_error
        root = draws - draws.mean(axis=0)
    root = root / (np.abs(root).max(axis=0, initial=0) + 1e-300)
    return root * (error / np.maximum(np.linalg.norm(root, axis=0), 1e-300))


def significance(estimate: Estimate, table: Coefficients, values: Estimates) -> tuple[np.ndarray, np.ndarray]:
    """The t statistics against 0 that agree with the intervals, and their p-values."""
    if not estimate.spec.instrumented or not isinstance(covariance := estimate.covariance, WeakInstruments):
        return values.p_value()
    changes = table.read(unflatten(estimate.model, covariance.weakness.moves))
    statistic = covariance.statistic(values.estimate, changes, values.std_error)
    return values._replace(estimate=statistic, std_error=np.ones_like(statistic)).p_value()


def long_frame(table: Coefficients, values: Estimates, statistic: np.ndarray, p_value: np.ndarray) -> pd.DataFrame:
    """The rows of `tidy()` for one table."""
    numbers = {"estimate": values.estimate, "std_error": values.std_error, "statistic": statistic, "p_value": p_value}
    numbers |= {"conf_low": values.conf_low, "conf_high": values.conf_high, "df": values.df}
    terms, parts = np.indices(values.estimate.shape)[-2:].reshape(2, -1)
    names = {"term": pd.Index(table.terms, dtype=str).take(terms), "part": pd.Index(table.parts, dtype=str).take(parts)}
    return pd.DataFrame(names | {name: array.ravel() for name, array in numbers.items()})


def tidy(
    estimate: Estimate, space: str | None = None, reference: Any = None, basis: Any = None, level: float = 0.95
) -> pd.DataFrame:
    if space is not None and (not isinstance(space, str) or space not in SPACES):
        raise unknown("space", space, SPACES)
    if reference is not None and space != "alr":
        raise DataError("`reference` belongs to space='alr'.")
    if basis is not None and space != "ilr":
        raise DataError("`basis` belongs to space='ilr'.")
    first, *others = tables(estimate)
    if estimate.spec.family.nests is not None:
        if space not in (None, "alr") or reference is not None:
            raise DataError(
                "A nested fit's coefficients are log-ratios to each nest's last part and to the last nest. Call tidy()."
            )
        frames = [_frame(estimate, table, level).assign(equation=table.equation) for table in (first, *others)]
        return pd.concat(frames, ignore_index=True)
    if space in (None, "clr") or not first.terms:
        frame = _frame(estimate, first, level)
    elif not estimate.spec.response.compositional:
        frame = _scalar_tidy(estimate, first, space, reference, basis, level)
    elif space == "simplex":
        frame = _on_simplex(estimate, first, level)
    else:
        frame = _frame(estimate, _in_coordinates(first, space, reference, basis), level)
    frames = [frame] * bool(len(frame)) + [_frame(estimate, table, level) for table in others]
    return pd.concat(frames, ignore_index=True) if others else frame


def biased_precision(estimate: Estimate) -> str | None:
    return next(
        (notice for notice in estimate.notices if notice.startswith((PRECISION_WITHIN, PRECISION_HIDDEN))), None
    )


def precision_tidy(estimate: Estimate, level: float) -> pd.DataFrame:
    design = estimate.spec.precision
    if reason := biased_precision(estimate):
        raise DataError(reason)
    if design is None or estimate.model.dispersion is None:
        raise DataError(f"This {estimate.spec.family.name!r} fit has no precision to estimate.")
    if estimate.optimum is not None:
        warn(ROUGH_PRECISION)
        estimate = estimate.replace(uncertainty=Uncertainty(missing=ROUGH_PRECISION))
    table = Coefficients(design.columns, ["log_precision"], lambda model: model.dispersion.coef)
    return _frame(estimate, _determined(design, table), level)


def selected(estimate: Estimate) -> list[str]:
    """The columns that a penalty kept, without the intercept."""
    if estimate.penalized is None:
        raise DataError("This fit has no penalty. See `params`.")
    kept = np.compress(estimate.penalized.any(axis=1), estimate.spec.design.columns).tolist()
    kept += [table.terms[0] for table in by_part_tables(estimate) if table.read(estimate.model).any()]
    return [column for column in kept if column != "Intercept"]


def _frame(estimate: Estimate, table: Coefficients, level: float) -> pd.DataFrame:
    return long_frame(table, *tested(estimate, table, level))


def _by_part_reader(row: int, parts: list[int]) -> Callable[[Any], np.ndarray]:
    return lambda model: model.by_part.full[..., row : row + 1, parts]


def _in_coordinates(table: Coefficients, space: str, reference: Any, basis: Any) -> Coefficients:
    parts, change = coordinates(table.parts, space, reference, basis)
    limits = np.broadcast_to(table.limits, (len(table.terms), len(table.parts)))
    with np.errstate(invalid="ignore"):
        odd = np.flatnonzero(limits.any(axis=0))
        limits = np.where(np.abs(change[odd]) > 1e-12, limits[:, odd, None] * change[odd], 0).sum(axis=1)
    above, below = change.argmax(axis=0), change.argmin(axis=0)

    def mix(clr: np.ndarray) -> np.ndarray:
        return clr @ change if space == "ilr" else clr[..., above] - clr[..., below]

    return Coefficients(table.terms, parts, lambda model: mix(table.read(model)), limits=limits, mix=mix, ratios=mix)


def _on_simplex(estimate: Estimate, table: Coefficients, level: float) -> pd.DataFrame:
    """Each row of clr coefficients as a composition of its finite parts. The test stays that of the clr coefficient."""
    finite = np.broadcast_to(np.equal(table.limits, 0), (len(table.terms), len(table.parts)))
    spread, varied = estimate.covariance, variation(estimate, table.read)
    with np.errstate(invalid="ignore"):
        shares = softmax(table.read(estimate.model), finite, -1)[1]
        if spread is not None and varied is not None:
            draws, moves = np.split(varied, [0 if spread.draws is None else len(spread.draws)])
            moves = shares * (moves - np.sum(shares * moves, axis=-1, keepdims=True))
            varied = np.concatenate([softmax(draws, finite, -1)[1], moves])
        values = _without_withheld(estimate, table, interval(shares, varied, spread, check_level(level), shares=True))
    columns = {name: np.where(finite, a, np.nan).ravel() for name, a in values._asdict().items() if name != "df"}
    return _frame(estimate, table, level).assign(**columns)


def _scalar_tidy(
    estimate: Estimate, table: Coefficients, space: Any, reference: Any, basis: Any, level: float
) -> pd.DataFrame:
    """For a scalar response the spaces apply to the coefficients of each covariate composition's main effect."""
    design = estimate.spec.design
    known = [part for factor in design.factors.values() for part in getattr(factor, "parts", ())]
    if reference is not None and reference not in known:
        raise unknown("reference part", reference, known)

    def block_frame(block: Block) -> pd.DataFrame:
        rows = slice(block.columns.start, block.columns.stop)
        factor = design.factors[block.factors[0][0]] if len(block.factors) == 1 else None
        terms, change = design.columns[rows], np.eye(len(block.columns))
        if isinstance(factor, Composition) and space == "simplex":
            turned = Coefficients(table.parts, terms, lambda model: model.dense.coef[..., rows, :].mT)
            return _on_simplex(estimate, turned, level).assign(term=terms, part=table.parts[0])
        if isinstance(factor, Composition):
            names, used = coordinates(factor.parts, space, reference if reference in factor.parts else None, basis)
            # Coefficients of coordinates change by the inverse transpose, which for alr drops the reference's.
            change = used.T if space == "ilr" else change[[factor.parts.index(name) for name in names]]
            terms = [f"{factor.label}[{name}]" for name in names]
        return _frame(
            estimate, Coefficients(terms, table.parts, lambda model: change @ model.dense.coef[..., rows, :]), level
        )

    return pd.concat(map(block_frame, design.blocks[estimate.spec.response.censored :]), ignore_index=True)
