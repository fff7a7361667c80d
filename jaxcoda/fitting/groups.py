"""`fit_groups`: the same regression within each group of a table."""

import collections
import contextlib
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxcoda.batch.devices import lengthen
from jaxcoda.batch.engine import map_members, warn_of_failures
from jaxcoda.batch.members import OwnRows, working_set
from jaxcoda.design.arranged import Problem, prepare
from jaxcoda.design.conditioning import whitened
from jaxcoda.design.frames import as_frame, as_names, missing_rows, select
from jaxcoda.design.problem import check_options
from jaxcoda.design.replacement import ZeroReplacement, assign_rules
from jaxcoda.errors import ConvergenceError, DataError, check_count, listing, warn
from jaxcoda.fitting.single import finish, refitter
from jaxcoda.methods.base import MAX_STEPS
from jaxcoda.optim.loop import Solution
from jaxcoda.results.fit import Fit
from jaxcoda.results.uncertainty import choose_vcov


@dataclass(frozen=True, eq=False, repr=False)
class GroupFits(Mapping[Hashable, Fit]):
    """A mapping from each group that could be fitted to its `Fit`.

    Attributes:
        by: The grouping columns.
        failed: Each group that could not be fitted, with the reason.
    """

    by: tuple[str, ...]
    _fits: dict[Hashable, Fit]
    failed: dict[Hashable, str]

    def __getitem__(self, group: Hashable) -> Fit:
        if group in self.failed:
            raise KeyError(f"Group {group!r} could not be fitted. {self.failed[group]}")
        return self._fits[group]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def __repr__(self) -> str:
        return f"<GroupFits by {listing(self.by)}: {len(self):,} fitted, {len(self.failed):,} failed>"

    def tidy(self, **options: Any) -> pd.DataFrame:
        """Each group's `Fit.tidy(**options)`, stacked after the grouping columns."""
        tables = [fit.tidy(**options) for fit in self.values()]
        names = [f"group_{name}" if name in tables[0] else name for name in self.by]
        keys = pd.DataFrame([key if len(names) > 1 else [key] for key in self], columns=names)  # type: ignore[arg-type]
        keys = keys.loc[keys.index.repeat([len(table) for table in tables])].reset_index(drop=True)
        return pd.concat([keys, pd.concat(tables, ignore_index=True)], axis=1)


def fit_groups(
    formula: str,
    data: Any,
    by: str | Sequence[str],
    *,
    vcov: Any = None,
    max_steps: int = MAX_STEPS,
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
        progress: Show a bar on a terminal or in a notebook.
        **options: `parts`, `method`, `weights`, `cluster`, `zeros`, `available` and `nests`, as in `fit`.
    """
    check_options("fit_groups", options)
    table, columns = as_frame(data), as_names(by, "`by`")
    if not columns:
        raise DataError("`by` needs at least one column.")
    keys, max_steps = select(table, columns).reset_index(drop=True), check_count("max_steps", max_steps)
    blank, available, zeros = missing_rows(keys), options.pop("available", None), options.pop("zeros", None)
    notes = [f"Dropped {blank.sum():,} rows that have no {listing(columns)}."] if blank.any() else []
    prepared: dict[Hashable, tuple[Problem, Any]] = {}
    failed: dict[Hashable, str] = {}
    for key, group in keys[~blank].groupby(columns if len(columns) > 1 else columns[0], observed=True):
        rows = group.index.to_numpy()
        own = {"available": _available_in(available, table.index, rows), "zeros": _zeros_in(zeros, table.index, rows)}
        try:
            with _collecting(notes, key):
                problem = whitened(prepare(formula, table.iloc[rows], reserved=columns, **own, **options))
                prepared[key] = problem, choose_vcov(problem, vcov)
        except DataError as error:
            failed[key] = str(error)
    counts = {name: r.count for problem, _ in prepared.values() for name, r in problem.replaced.items() if r.count}
    assign_rules(zeros, counts, "")  # refuses one rule for compositions whose zeros lie in different groups
    solutions, fits = _solve({key: problem for key, (problem, _) in prepared.items()}, max_steps, progress), {}
    for key, (problem, chosen) in prepared.items():
        try:
            with _collecting(notes, key):
                refit = refitter(problem, options, vcov=vcov, max_steps=max_steps)
                fits[key] = finish(problem, solutions[key], chosen, refit)
        except (DataError, ConvergenceError) as error:
            failed[key] = str(error)
    if not fits:
        first = next((f"The first, {key!r}: {reason}" for key, reason in failed.items()), "There are no rows.")
        raise DataError(f"No group could be fitted. {first}")
    if notes:
        warn(listing(notes, 3))
    warn_of_failures(len(failed), len(failed) + len(fits), f"groups ({listing(map(repr, failed))}; see `failed`)")
    return GroupFits(tuple(columns), fits, failed)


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
    return zeros.for_rows(labels, rows) if isinstance(zeros, ZeroReplacement) else zeros


@contextlib.contextmanager
def _collecting(notes: list[str], key: Hashable) -> Iterator[None]:
    """Gather one group's warnings, so that a thousand groups give one."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    notes += [f"Group {key!r}: {warning.message}" for warning in caught]


def _solve(problems: dict[Hashable, Problem], max_steps: int, progress: bool) -> dict[Hashable, Solution]:
    """Batch the groups that have the same columns and whose sizes lie within a factor of four."""
    buckets = collections.defaultdict(list)
    solutions: dict[Hashable, Solution] = {}
    for key, problem in problems.items():
        shapes = tuple(leaf.shape[:-1] for leaf in jax.tree.leaves(problem.rows))
        buckets[problem.method, shapes, (len(problem.rows.weights) - 1).bit_length() // 2].append(key)
    for (method, _, _), keys in buckets.items():
        members = [problems[key].rows for key in keys]
        largest = max(members, key=lambda rows: len(rows.weights))

        def own(numbers: np.ndarray, members: Any = members, size: int = len(largest.weights)) -> dict[str, Any]:
            rows = jax.tree.map(lambda *leaves: np.stack(leaves), *(lengthen(members[i], size) for i in numbers))
            return {name: getattr(rows, name) for name in ("x", "y", "weights", "available", "extra")}

        stack = map_members(
            OwnRows(method), ({}, max_steps), own, len(keys), working_set(largest), progress=progress, label="groups"
        )
        solutions |= {key: jax.tree.map(lambda leaf, i=i: np.asarray(leaf[i]), stack) for i, key in enumerate(keys)}
    return solutions
