"""A `Problem`: everything that a fit needs from a formula and a table, checked before anything is compiled."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcoda.design.absorbed import learn_absorbed
from jaxcoda.design.availability import both, by_blanks, check_linked, is_nonzero, read_available, withdrawn
from jaxcoda.design.blanks import keep_rows, naming_blanks
from jaxcoda.design.by_part import check_differs
from jaxcoda.design.columns import Columns
from jaxcoda.design.compositions import Parts, check_present, locate
from jaxcoda.design.expressions import Variables
from jaxcoda.design.formula import PART, Stages, Term
from jaxcoda.design.frames import as_frame, missing_cells
from jaxcoda.design.levels import Factors
from jaxcoda.design.long import Long, lines_offered
from jaxcoda.design.matrix import Design
from jaxcoda.design.outcomes import check_outcome
from jaxcoda.design.outline import Outline, outline
from jaxcoda.design.response import read_response, read_times
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.design.survey import read_design, read_frequencies
from jaxcoda.design.wholes import check_response, compositions, read_compositions
from jaxcoda.errors import DataError, listing, unknown, warn
from jaxcoda.runtime.host import empty
from jaxcoda.runtime.rows import padded_size
from jaxcoda.runtime.threads import one_at_a_time
from jaxcoda.transforms.limits import BelowLimit, read_limits, shares_hidden
from jaxcoda.transforms.replacement import Replaced, Rule, assign_rules

_OPTIONS = (
    "parts",
    "method",
    "weights",
    "frequencies",
    "cluster",
    "strata",
    "zeros",
    "available",
    "nests",
    "by_part",
    "long",
)


@dataclass(frozen=True, eq=False)
class Problem:
    """A checked regression problem. Its arrays have rows on the last axis, padded with copies of the first row.

    Attributes:
        spec: The model, and how it reads any rows.
        sample: The rows fitted.
        x: The raw design of the mean.
        dispersion: The raw design of the log precision, if the loss has one.
        by_part: The by-part columns, if there are any.
        factors: The absorbed factors, of which there may be none.
        first: For a formula with instruments, the problem that has them in place of the endogenous terms.
        offset: The sum of an outcome's offsets, if it has any.
    """

    spec: Specification
    sample: Sample
    x: Float[np.ndarray, "c size"]
    dispersion: Float[np.ndarray, "r size"] | None
    by_part: Float[np.ndarray, "q D size"] | None
    factors: Factors
    first: "Problem | None" = None
    offset: Float[np.ndarray, " size"] | None = None

    @property
    def levels(self) -> Int[np.ndarray, "F size"] | None:
        """The level numbers of the absorbed factors, if there are any."""
        return self.factors.codes if self.factors.sizes else None

    def clustered_by_first_factor(self) -> "Problem":
        """The same problem clustered by its first absorbed factor, unless there are strata.

        It takes three levels: the scores of two clusters are equal and opposite, and say little of their variance.
        """
        if not self.factors.sizes or self.factors.sizes[0] < 3 or self.spec.strata:
            return self
        spec = dataclasses.replace(self.spec, cluster=tuple(self.factors.labels[:1]))
        sample = dataclasses.replace(self.sample, clusters=self.factors.codes[:1, : self.sample.n].astype(int))
        return dataclasses.replace(self, spec=spec, sample=sample)


@one_at_a_time
def prepare(
    formula: str,
    data: Any,
    *,
    parts: Parts | None = None,
    method: Any = None,
    weights: str | None = None,
    frequencies: str | None = None,
    strata: str | None = None,
    cluster: str | Sequence[str] | Literal[False] | None = None,
    zeros: Rule | Mapping[str, Rule] | None = None,
    available: Any = None,
    nests: Any = None,
    by_part: Any = None,
    long: Long | None = None,
    reserved: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    stages: Stages | None = None,
    limit: Callable[[Design, int, int], None] | None = None,
    penalized: bool = False,
) -> Problem:
    """Read and check the data. The arguments are those of `fit`.

    A `.` in the formula also skips `reserved`, and what the brackets of `stages` read. If `data` was cut from a wider
    table, `columns` are that table's. With `long`, `data` may be pivoted already. `limit(design, rows, parts)` may
    refuse a design before it is built. For `penalized`, see `Design.learn`.
    """
    table = as_frame(data)
    options: dict[str, Any] = {"parts": parts, "method": method, "weights": weights, "cluster": cluster}
    options |= {"available": available, "nests": nests, "by_part": by_part, "long": long}
    options |= {"frequencies": frequencies, "strata": strata, "stages": stages}
    model = outline(formula, table, reserved=reserved, columns=columns, **options)
    used, zeros = read_limits(model.used(table), zeros, compositions(model.response, model.covariates, model.nuisance))
    available = by_blanks(available, model.response, used)
    blank, excused = _blank_cells(model, used, available)
    counts = read_frequencies(used, frequencies)
    kept, w, blanks = keep_rows(used, blank, weights, occurs=counts > 0, parts=model.response.columns)
    rows, repeats = kept, 1 if frequencies is None else counts[kept]
    if frequencies is not None:
        rows, w = np.flatnonzero(kept).repeat(repeats), w.repeat(repeats) / np.dot(w, repeats)
    with naming_blanks(blanks):
        if model.response.one_hot and not kept.all():  # the parts are those chosen in the rows kept
            model = outline(formula, table[kept], reserved=reserved, columns=columns, **options)
        # A copy, since the caller may write to the table's arrays later.
        frame = used.copy() if rows is kept and kept.all() else used.iloc[rows]
        y = read_response(
            model.response, model.outcome, model.left, frame, None if excused is None else excused[:, rows]
        )
        check_response(model, y)
        if model.family.outcome is not None:
            check_outcome(model.family.outcome, model.response.name, y[0], frame.index, bool(np.any(repeats > 1)))
        offered = _offered(model, available, y, frame, used.index, rows)
        replaced, response = _replacements(model, zeros, frame, y, offered, used.index, rows), model.response
        if penalized and response.name in replaced and replaced[response.name].censored:
            raise DataError("A penalty cannot be combined with BelowLimit in the response. Fit without one.")
        if long is not None and ((y == 0) | (y == 1)).all() and (y.sum(axis=0) == 1).all():
            response = dataclasses.replace(response, one_hot=True)
        if model.family.loss.needs_positive or response.name in replaced:
            y = _positive_response(model, y, replaced.get(response.name), frame.index, offered)
        totals = y.sum(axis=0) if response.compositional else np.ones(len(frame))
        y /= totals
        clusters, stratified = read_design(used, counts, rows, model.cluster, strata)
        sample = Sample(frame, kept, used.index[~kept], y, totals, w, offered, clusters, blanks, stratified, repeats)
        sample = dataclasses.replace(sample, spells=read_times(response, model.outcome, model.left, frame))
        spec = Specification(
            formula=formula,
            parts=model.parts,
            family=model.family,
            response=response,
            design=Design(model.covariates, replaced, offsets=model.offsets),
            precision=None if model.precision is None else Design(model.nuisance, replaced),
            weights=weights,
            cluster=model.cluster,
            restricted=available is not None and available is not True,
            replaced=replaced,
            taken=model.taken,
            long=long,
            strata=strata,
            frequencies=frequencies,
            total=_total(model, frame),
        )
        check = None if limit is None else lambda design: limit(design, *y.shape[::-1])
        return _encoded(model, spec, sample, check, penalized)


@one_at_a_time
def widen(formula: str, data: Any, *, zeros: Any = None, **options: Any) -> pd.DataFrame:
    """The table with one line for each row, given the arguments of `prepare`, which takes any of its rows as `data`.

    A long table keeps the columns that the model reads and those `reserved`, which must not vary within a row.
    """
    table = as_frame(data)
    if (frequencies := options.get("frequencies")) is not None:  # the limit holds for all the rows together
        read_frequencies(outline(formula, table, **options).used(table), frequencies)
    return table if options.get("long") is None else outline(formula, table, **options).used(table)


def check_options(caller: str, options: Iterable[str], without: str = "") -> None:
    """Refuse keywords that do not describe the data, for a call that passes its options on to `prepare`."""
    allowed = [name for name in _OPTIONS if name != without]
    for name in options:
        if name not in allowed:
            raise unknown(f"option of {caller}", name, allowed)


def pad(values: np.ndarray, size: int, fill: Any) -> np.ndarray:
    """A copy whose last axis is lengthened to `size`."""
    shape = (*values.shape[:-1], size)
    out = np.empty(shape, bool) if values.dtype == bool else empty(shape)
    out[..., : values.shape[-1]], out[..., values.shape[-1] :] = values, fill
    return out


def _total(model: Outline, frame: pd.DataFrame) -> Design | None:
    """See `Specification.total`."""
    if not model.response.compositional or model.response.columns or model.response.one_hot:
        return None
    parts, names = [term.factors[0] for term in model.left], model.outcome
    inner = {alias for part in parts for alias in names.used(part) if alias != part}
    reading = Columns(numeric=names.sources.keys() - inner)  # a column that is a part by itself is read as amounts
    design = Design(names, reading=reading, offsets=[f"I(0 + ({part}))" for part in parts])
    design.learn([], frame)
    return design


def _encoded(
    model: Outline, spec: Specification, sample: Sample, limit: Callable[[Design], None] | None, penalized: bool
) -> Problem:
    """Learn the designs of `spec` from the rows, and make their arrays."""
    design, frame, n, size = spec.design, sample.frame, sample.n, padded_size(sample.n)
    dispersion = by_part = None
    variables = design.learn(model.sides, frame, sample.available, limit, penalized, model.absorbed)
    if spec.precision is not None and model.precision is not None:
        if model.nuisance.varying() or any(PART in term.factors for term in model.precision):
            raise DataError("The precision is one number for each row, so its formula takes no by-part term.")
        dispersion = padded_design(
            spec.precision, spec.precision.learn([model.precision], frame, limit=limit), frame, size
        )
    if design.by_part is not None:
        by_part = empty((len(design.by_part.columns), len(design.parts), size))
        cells = design.by_part_matrix(variables, frame.index, by_part[..., :n])
        for name, values in zip(design.by_part.columns, cells, strict=True):
            if not np.isfinite(values).all():
                where = locate(~np.isfinite(values), design.parts, frame.index)
                raise DataError(f"The product {name} overflows for {where}. Rescale its columns.")
        check_differs(cells, design.by_part.columns, sample.available)
        by_part[..., n:] = by_part[..., :1]
    levels = np.empty((len(model.absorbed), size), np.int32)
    for aliases, codes in zip(model.absorbed, levels, strict=True):
        factor, codes[:n] = learn_absorbed(design.names, aliases, variables)
        design.absorbed.append(factor)
    levels[:, n:] = levels[:, :1]
    factors = design.link_levels(levels)
    offset = next((pad(own[0], size, own[0, 0]) for own in design.offset(variables, frame.index)), None)
    x = padded_design(design, variables, frame, size)
    return Problem(spec, sample, x, dispersion, by_part, factors, offset=offset)


def padded_design(design: Design, variables: Variables, frame: pd.DataFrame, size: int) -> np.ndarray:
    x = empty((len(design.columns), size))
    if not np.isfinite(design.matrix(variables, frame.index, x[:, : len(frame)])).all():
        cells = ~np.isfinite(x[:, : len(frame)])
        raise DataError(f"A product overflows: {locate(cells, design.columns, frame.index)}. Rescale its columns.")
    x[:, len(frame) :] = x[:, :1]  # a copy of a real row is valid under every model
    return x


def _blank_cells(model: Outline, used: pd.DataFrame, available: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The blanks in `used` that cost their row, and those of the response that stand for a part not on offer.

    A blank in a by-part variable costs no row: it is an error if the part is on offer, and nothing otherwise.
    """
    missing = missing_cells(used)
    if not missing.any():
        return missing, None
    blank, excused = missing & used.columns.isin(model.by_row)[:, None], None
    if columns := model.response.columns:
        positions = used.columns.get_indexer(list(columns))
        excused = missing[positions] & withdrawn(available, model.response.parts, used.index)[: len(columns)]
        excused &= ~excused.all(axis=0)
        blank[positions] |= missing[positions] & ~excused
    return blank, excused


def _offered(
    model: Outline, available: Any, y: np.ndarray, frame: pd.DataFrame, labels: pd.Index, kept: np.ndarray
) -> np.ndarray | None:
    parts, declared = model.response.parts, None
    if model.response.compositional:
        _check_occurring(model, y)
    if is_nonzero(available):
        declared = y > 0
    elif available is not None and available is not True:
        declared = read_available(available, parts, labels, kept)
        if (present := ~declared & (y > 0)).any():
            raise DataError(
                f"A part that is not available must be 0, but is not: {locate(present, parts, frame.index)}. "
                "Correct `available` or the data."
            )
    offered = both(declared, None if model.long is None else lines_offered(model.long, frame, parts), frame.index)
    if offered is not None:
        check_linked(offered, parts)
    return offered


def _check_occurring(model: Outline, y: np.ndarray) -> None:
    """A part that never occurs was still on offer. It can be fitted only if no coefficient is its own."""

    def is_shared(term: Term) -> bool:
        sources = (source for factor in term.factors for source in model.covariates.used(factor).values())
        return PART not in term.factors and any(source.kind == "by_part" for source in sources)

    if not model.covariates.varying():
        check_present(y, model.response.parts)
    elif absent := [repr(part) for part, own in zip(model.response.parts, y, strict=True) if not own.any()]:
        if model.absorbed or not all(is_shared(term) for terms in model.sides for term in terms):
            raise DataError(
                f"Part {listing(absent)} is 0 in every row, so an intercept or a coefficient of its own has no finite "
                "value. Leave it out of the table and of `by_part`, or use only by-part terms, as in '~ 0 + price'."
            )
        warn(f"Part {listing(absent)} is 0 in every row. It has by-part values, so it counts as on offer.")


def _replacements(
    model: Outline,
    zeros: Any,
    frame: pd.DataFrame,
    y: np.ndarray,
    offered: np.ndarray | None,
    labels: pd.Index,
    kept: np.ndarray,
) -> dict[str, Replaced]:
    response, under_log = model.response.name, read_compositions(model, frame)
    own = zeros.get(response) if isinstance(zeros, Mapping) else None if under_log else zeros
    if model.family.loss.needs_positive or (isinstance(own, BelowLimit) and model.response.compositional):
        under_log[response] = y
    for name in zeros if isinstance(zeros, Mapping) else ():
        if name not in (declared := [*model.parts, response]):
            raise unknown("composition in `zeros`", name, declared)
    counts = {name: int(np.sum(amounts == 0)) for name, amounts in under_log.items()}
    if offered is not None and response in counts:
        counts[response] -= int(np.sum(~offered))
    replaced = {}
    for name, rule in assign_rules(zeros, counts, response).items():
        totals = under_log[name].sum(axis=0)
        rule, censored = rule.for_rows(labels, kept), ""
        if isinstance(rule, BelowLimit):
            parts = _censored_parts(model, name, offered)
            rule, censored = rule.learn(under_log[name], parts, frame.index), shares_hidden(under_log[name] == 0, parts)
        replaced[name] = Replaced(rule, counts[name], (totals.min(), totals.max()), censored)
    return replaced


def _censored_parts(model: Outline, name: str, offered: np.ndarray | None) -> tuple[str, ...]:
    """The columns of a composition that has a `BelowLimit`, if the model can have one there."""
    response = name == model.response.name
    obstacles = {
        "`by_part`": model.covariates.varying(),
        "`long`": response and model.long is not None,
        "`available`": response and offered is not None,
        "a response whose parts are not plain columns": response and not model.response.columns,
        f"the counts of {model.family.name!r}": response
        and (loss := model.family.loss).reads_totals
        and not loss.models_total,
    }
    if found := [what for what, there in obstacles.items() if there]:
        raise DataError(f"BelowLimit cannot be combined with {found[0]}. For {name!r}, use a ZeroReplacement.")
    return compositions(model.response, model.covariates, model.nuisance)[name]


def _positive_response(
    model: Outline, y: np.ndarray, replaced: Replaced | None, index: pd.Index, offered: Any
) -> np.ndarray:
    if replaced is not None:
        return replaced.rule.apply(y, model.response.parts, index, model.family.nest_numbers, offered)
    if (zero := y == 0 if offered is None else (y == 0) & offered).any():
        raise DataError(
            f"Method {model.family.name!r} takes logarithms, but the response has zeros: "
            f"{locate(zero, model.response.parts, index)}. Use method='kl' or 'zadr', which allow them; or pass "
            "zeros=ZeroReplacement(value=...) in the data's units."
        )
    return y
