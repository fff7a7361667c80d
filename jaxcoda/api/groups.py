"""`fit_groups`: the same regression within each group of a table."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.api.fit import Fit
from jaxcoda.design.frames import as_frame, as_names, missing_rows, select
from jaxcoda.design.problem import check_options, prepare, widen
from jaxcoda.design.subtotals import DoubleCountingError
from jaxcoda.errors import ConvergenceError, DataError, check_count, check_flag, collect_notices, listing, warn
from jaxcoda.estimation.columns import check_design
from jaxcoda.estimation.search import MAX_STEPS
from jaxcoda.estimation.setup import Setup, set_up
from jaxcoda.estimation.together import solve_together
from jaxcoda.estimation.unpenalized import finish
from jaxcoda.estimation.vcov import choose_vcov, with_default_cluster
from jaxcoda.inference.alike import Alike, is_shared, solve_alike
from jaxcoda.inference.computed import with_errors
from jaxcoda.inference.debiasing import debiased
from jaxcoda.inference.problems import estimate_problem
from jaxcoda.runtime.batches import warn_of_failures
from jaxcoda.runtime.threads import FILTERS_LOCK, quiet_blas
from jaxcoda.transforms.replacement import Rule, assign_rules


@dataclass(frozen=True, eq=False, repr=False)
class GroupFits(Mapping[Hashable, Fit]):
    """A mapping from each group that could be fitted to its `Fit`.

    Attributes:
        by: The grouping columns.
        failed: Each group that could not be fitted, with the reason.
    """

    by: tuple[str, ...]
    _fits: dict[Hashable, Fit | Callable[[], Fit]]
    failed: dict[Hashable, str]
    _alike: Sequence[tuple[Alike, list[Hashable]]] = ()

    def __getitem__(self, group: Hashable) -> Fit:
        if group in self.failed:
            raise KeyError(f"Group {group!r} could not be fitted. {self.failed[group]}")
        if not isinstance(fit := self._fits[group], Fit):  # a group among the alike gets its own record on first use
            fit = self._fits[group] = fit()
        return fit

    def __contains__(self, group: object) -> bool:
        return group in self._fits

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def __repr__(self) -> str:
        return f"<GroupFits by {listing(self.by)}: {len(self):,} fitted, {len(self.failed):,} failed>"

    def tidy(self, **options: Any) -> pd.DataFrame:
        """Each group's `Fit.tidy(**options)`, stacked after the grouping columns."""
        # A scalar response has a table for each term in the other spaces.
        whole = [pair for pair in self._alike if pair[0].spec.response.compositional or not options.get("space")]
        rest = self._fits.keys() - {key for _, keys in whole for key in keys}
        with quiet_blas(0):
            pieces = [(alike.tidy(**options), keys) for alike, keys in whole]
            pieces += [(self[key].tidy(**options), [key]) for key in self if key in rest]
        position = {key: i for i, key in enumerate(self)}
        owners = np.concatenate(
            [np.repeat([position[key] for key in keys], len(table) // len(keys)) for table, keys in pieces]
        )
        order, table = np.argsort(owners, stable=True), pd.concat([table for table, _ in pieces])
        names = [f"group_{name}" if name in table else name for name in self.by]
        keys = pd.DataFrame(list(self) if len(names) > 1 else {names[0]: list(self)}, columns=names).iloc[owners[order]]
        return pd.concat([keys.reset_index(drop=True), table.iloc[order].reset_index(drop=True)], axis=1)


@quiet_blas(0)
def fit_groups(
    formula: str,
    data: Any,
    by: str | Sequence[str],
    *,
    vcov: Any = None,
    max_steps: int = MAX_STEPS,
    debias: bool = True,
    progress: bool = True,
    **options: Any,
) -> GroupFits:
    """Fit each group as `fit` would, with the solves batched. Groups may differ in size and in their levels.

    Args:
        formula: As in `fit`.
        data: As in `fit`.
        by: The column, or columns, whose values make the groups.
        vcov: As in `fit`.
        max_steps: The most steps for each fit.
        debias: As in `fit`.
        progress: Show a bar on a terminal or in a notebook.
        **options: `parts`, `method`, `weights`, `frequencies`, `cluster`, `strata`, `zeros`, `available`, `nests`,
            `by_part` and `long`, as in `fit`.
    """
    check_options("fit_groups", options)
    check_flag("debias", debias)
    if not (columns := as_names(by, "`by`")):
        raise DataError("`by` needs at least one column.")
    table = widen(formula, data, reserved=columns, **options)
    keys, max_steps = select(table, columns).reset_index(drop=True), check_count("max_steps", max_steps)
    blank, available, zeros = missing_rows(keys), options.pop("available", None), options.pop("zeros", None)
    notes = [f"Dropped {blank.sum():,} rows that have no {listing(columns)}."] if blank.any() else []
    prepared: dict[Hashable, tuple[Setup, Any, list[str]]] = {}
    failed: dict[Hashable, str] = {}
    with FILTERS_LOCK:
        grouped = keys[~blank].groupby(columns, observed=True)
        order, sizes = np.flatnonzero(~blank)[np.argsort(grouped.ngroup(), kind="stable")], grouped.size()
    members = dict(zip(sizes.index.tolist(), np.split(order, np.cumsum(sizes.to_numpy())), strict=False))
    fits: dict[Hashable, Any] = {}
    alike = []
    if vcov in (None, "robust") and available is None and zeros is None:
        alike = _together(formula, table, members, options | {"reserved": columns}, max_steps, progress, fits)
    for key, rows in members.items():
        if key in fits:
            continue
        own = {"available": _available_in(available, table.index, rows), "zeros": _zeros_in(zeros, table.index, rows)}
        try:
            with collect_notices() as notices:
                problem = prepare(formula, table.iloc[rows], reserved=columns, limit=check_design, **own, **options)
                problem = with_default_cluster(problem, options.get("cluster"), vcov)
                if problem.spec.imputed:  # it is a batch by itself
                    estimate = estimate_problem(problem, vcov, None, max_steps, debias=debias)
                    fits[key] = Fit(estimate.replace(notices=tuple(notices)))
                    notes += [f"Group {key!r}: {notice}" for notice in notices]
                    continue
                prepared[key] = set_up(problem, may_fold=True), choose_vcov(problem.spec, problem.sample, vcov), notices
        except (DataError, ConvergenceError) as error:
            failed[key] = str(error)
    counts = {name: r.count for setup, *_ in prepared.values() for name, r in setup.spec.replaced.items() if r.count}
    assign_rules(zeros, counts, "")  # refuses one rule for compositions whose zeros lie in different groups
    solutions = solve_together({key: setup for key, (setup, *_) in prepared.items()}, max_steps, progress)
    for key, (setup, chosen, notices) in prepared.items():
        try:
            with collect_notices() as later:
                estimate = with_errors(finish(setup, solutions[key], chosen, max_steps), chosen)
                estimate = debiased(estimate) if debias else estimate
            fits[key] = Fit(estimate.replace(notices=(*notices, *later)))
            notes += [f"Group {key!r}: {notice}" for notice in fits[key].estimate.notices]
        except (DataError, ConvergenceError) as error:
            failed[key] = str(error)
    if not fits:
        first = next((f"The first, {key!r}: {reason}" for key, reason in failed.items()), "There are no rows.")
        raise DataError(f"No group could be fitted. {first}")
    if notes:
        warn(listing(notes, 3))
    warn_of_failures(len(failed), len(failed) + len(fits), f"groups ({listing(map(repr, failed))}; see `failed`)")
    return GroupFits(tuple(columns), {key: fits[key] for key in members if key in fits}, failed, alike)


def _together(
    formula: str,
    table: pd.DataFrame,
    members: dict[Hashable, np.ndarray],
    options: dict[str, Any],
    max_steps: int,
    progress: bool,
    fits: dict[Hashable, Any],
) -> list[tuple[Alike, list[Hashable]]]:
    """Solve as whole arrays the groups that need nothing of their own, and enter in `fits` how to get each `Fit`."""
    if any(options.get(name) is not None for name in ("cluster", "strata", "frequencies", "nests", "by_part", "long")):
        return []
    try:
        with collect_notices():  # a group that loses a row is read again by itself
            problem = prepare(formula, table, limit=check_design, **options)
    except DoubleCountingError:
        raise
    except DataError:
        return []
    if not is_shared(problem):
        return []
    keys, kept, options = list(members), problem.sample.kept, options | {"columns": table.columns.tolist()}
    moved = np.cumsum(kept) - 1
    complete = {number: moved[rows] for number, rows in enumerate(members.values()) if kept[rows].all()}
    found = solve_alike(problem, complete, max_steps, progress)
    for number in (number for alike in found for number in alike.groups):
        fits[keys[number]] = functools.partial(
            _fit_rows, formula, problem.sample.frame, complete[number], options, max_steps
        )
    return [(alike, [keys[number] for number in alike.groups]) for alike in found]


def _fit_rows(formula: str, frame: pd.DataFrame, rows: np.ndarray, options: dict[str, Any], max_steps: int) -> Fit:
    return Fit.of(lambda: estimate_problem(prepare(formula, frame.iloc[rows], **options), None, None, max_steps))


def _available_in(available: Any, labels: pd.Index, rows: np.ndarray) -> Any:
    """A group's share of `available`: by position, if it lines up with the whole table."""
    if isinstance(available, np.ndarray):
        return available[rows] if available.shape[:1] == labels.shape else available
    if isinstance(available, Mapping) or hasattr(available, "to_pandas"):
        available = as_frame(available, "available")
        available = available.set_axis(labels) if len(available) == len(labels) else available
    aligned = isinstance(available, pd.DataFrame) and available.index.equals(labels)
    return available.iloc[rows] if aligned else available


def _zeros_in(zeros: Any, labels: pd.Index, rows: np.ndarray) -> Any:
    if isinstance(zeros, Mapping):
        return {name: _zeros_in(rule, labels, rows) for name, rule in zeros.items()}
    return zeros.for_rows(labels, rows) if isinstance(zeros, Rule) else zeros
