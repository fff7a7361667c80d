"""Comparing methods: by cross-validation on a table, and by simulation (Alenazi, section 3)."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.design.frames import as_array
from jaxcoda.design.problem import Problem, check_options, pad, prepare
from jaxcoda.errors import DataError, check_count, collect_notices, listing
from jaxcoda.estimation.columns import check_design, check_size
from jaxcoda.estimation.folds import assign_folds, fold_average
from jaxcoda.estimation.members import HeldOut, fold_seed, working_set
from jaxcoda.estimation.setup import set_up
from jaxcoda.estimation.simulation import Trial, true_coefficients
from jaxcoda.losses import KL, Loss, find_loss
from jaxcoda.models import Dense, Model, Softmax
from jaxcoda.runtime.batches import map_members, warn_of_failures

Methods = Sequence[str | Loss] | str


def compare_methods(
    formula: str,
    data: Any,
    methods: Methods,
    folds: Any = 10,
    repeats: int = 1,
    seed: int = 0,
    *,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Score methods by repeated K-fold cross-validation, on the same folds.

    Held-out rows are scored as observed, before any zero replacement. Spline knots come from the whole table.

    Args:
        formula: As in `fit`, with a compositional response.
        data: As in `fit`.
        methods: Names or method objects.
        folds: A number of folds, or one label for each row.
        repeats: How many random splits to average.
        seed: For the splits.
        progress: Show a bar on a terminal or in a notebook.
        **options: `parts`, `weights`, `frequencies`, `zeros`, `available`, `nests`, `by_part` and `long` as in
            `fit`; `cluster`, read within any `strata`, keeps clusters whole.

    Returns:
        By method: the mean held-out divergence per row (`kl`, `js`), its standard error over the folds of a split
        (`kl_std_error`, `js_std_error`), and how many folds `failed` and are left out.
    """
    check_options("compare_methods", options, without="method")
    records, reference = _named(methods), prepare(formula, data, method="kl", limit=check_design, **options)
    sample, size = reference.sample, reference.x.shape[1]
    numbers = assign_folds(reference.spec, sample, folds, repeats, seed)
    _check_levels_seen(reference, numbers)
    count, observed = numbers.max() + 1, pad(sample.y, size, sample.y[:, :1])
    offered = (
        np.ones(observed.shape, bool)
        if sample.available is None
        else pad(sample.available, size, sample.available[:, :1])
    )
    table = {}
    for name, record in records.items():
        with collect_notices():  # dropped rows were reported above
            setup = set_up(prepare(formula, data, method=record, **options))
        if setup.sample.n != sample.n:
            raise DataError(f"{name} has covariates of its own with missing values. Drop those rows first.")
        own = offered if setup.pinned is None else offered & ~setup.pinned.cells
        shared = (setup.template, setup.rows, observed, own, np.pad(numbers, ((0, 0), (0, size - sample.n))))
        sums = map_members(
            HeldOut(setup.loss),
            shared,
            lambda i: np.divmod(i, count),
            len(numbers) * count,
            working_set(setup.loss, setup.template, size),
            progress=progress,
            label=name,
        ).reshape(len(numbers), count, 3)
        scored = np.isfinite(sums).all(axis=-1)
        splits = [fold_average(s[ok, 1:] / s[ok, :1], s[ok, 0]) for s, ok in zip(sums, scored, strict=True) if ok.any()]
        (kl, js), (kl_error, js_error) = np.mean(splits, axis=0) if splits else np.full((2, 2), np.nan)
        table[name] = {
            "kl": kl,
            "kl_std_error": kl_error,
            "js": js,
            "js_std_error": js_error,
            "failed": int(np.sum(~scored)),
        }
        warn_of_failures(table[name]["failed"], scored.size, f"folds of {name}")
    return pd.DataFrame.from_dict(table, "index").rename_axis("method")


def _check_levels_seen(problem: Problem, numbers: np.ndarray) -> None:
    """Refuse folds that hold out a whole absorbed level, whose effect the other rows cannot give."""
    for factor, codes in zip(
        problem.spec.design.absorbed, () if problem.levels is None else problem.levels, strict=True
    ):
        codes = codes[: problem.sample.n]
        for folds in numbers:
            seen = np.bincount(np.unique(codes * (folds.max() + 1) + folds) // (folds.max() + 1))
            if (seen < 2).any():
                levels = listing(factor.levels[i] for i in np.flatnonzero(seen < 2))
                raise DataError(
                    f"All the rows of {factor.label} = {levels} lie in one fold, so nothing predicts them. "
                    "Give `folds` as labels that spread each level's rows."
                )


def bias_study(
    n: Sequence[int],
    n_parts: Sequence[int],
    n_covariates: Sequence[int],
    methods: Methods,
    with_zeros: bool = False,
    with_outliers: bool = False,
    replicates: int = 500,
    seed: int = 0,
    *,
    progress: bool = True,
) -> pd.DataFrame:
    """Alenazi's simulation study: how far each method's coefficients fall from those of a logistic-normal truth.

    Args:
        n: Sample sizes.
        n_parts: Numbers of parts.
        n_covariates: Numbers of covariates.
        methods: Names or method objects. All see the same data sets.
        with_zeros: A quarter of the rows each lose ceil(0.4 D) - 1 parts at random.
        with_outliers: The 5% of rows with the longest alr have it tripled.
        replicates: Data sets for each cell.
        seed: For the true coefficients and the data. A cell's result does not depend on the other cells.
        progress: Show a bar on a terminal or in a notebook.

    Returns:
        For each cell and method: `error`, the mean Frobenius distance of the alr coefficients from the truth (the
        paper's "bias"); `mc_error`, its standard error; `relative`, its ratio to KL's; `bias`, the norm of the mean
        difference; and how many fits `failed` and are left out.
    """
    records, replicates, seed = _named(methods), check_count("replicates", replicates, 2), check_count("seed", seed, 0)
    for name, record in records.items():
        if record.reads_totals:
            raise DataError(f"The study draws shares, and {name!r} with these options needs each row's total.")
        if with_zeros and record.needs_positive:
            raise DataError(f"Method {name!r} cannot fit zeros. Use 'zadr' or a divergence with `with_zeros`.")
        if str(record.precision_formula or "1").strip() != "1":
            raise DataError("The study has no precision covariates. Use method 'dirichlet' or 'zadr'.")
    axes = [("n", n, 4), ("n_parts", n_parts, 2), ("n_covariates", n_covariates, 1)]
    cells = list(
        itertools.product(
            *(
                [check_count(name, v, least) for v in np.atleast_1d(as_array(given)).tolist()]
                for name, given, least in axes
            )
        )
    )
    for size, D, p in cells:
        check_size(p + 1, D)
        if size <= p + 1:
            raise DataError(f"n = {size} is too few rows for {p} covariates.")
    table = []
    for size, D, p in cells:
        shared = (true_coefficients(seed, D, p), fold_seed(seed, size, D, p), bool(with_zeros), bool(with_outliers))
        work = working_set(KL(), Model(Softmax(), Dense(np.zeros((p + 1, D - 1)))), size)
        cell = {}
        for name, record in ({"kl": KL()} | records).items():
            label = f"n = {size}, D = {D}, p = {p}, {name}"
            gaps = map_members(
                Trial(record, size), shared, np.asarray, replicates, work, progress=progress, label=label
            )
            cell[name] = _errors(gaps)
            warn_of_failures(cell[name]["failed"], replicates, f"fits ({label})")
        keys = {"n": size, "n_parts": D, "n_covariates": p}
        table += [
            keys | {"method": name, "relative": cell[name]["error"] / cell["kl"]["error"]} | cell[name]
            for name in records
        ]
    return pd.DataFrame(
        table, columns=["n", "n_parts", "n_covariates", "method", "error", "mc_error", "relative", "bias", "failed"]
    )


def _errors(gaps: np.ndarray) -> dict[str, Any]:
    kept = gaps[np.isfinite(gaps).all(axis=(1, 2))]
    if len(kept) < 2:
        return {"error": np.nan, "mc_error": np.nan, "bias": np.nan, "failed": len(gaps) - len(kept)}
    distances = np.linalg.norm(kept, axis=(1, 2))
    spread = distances.std(ddof=1) / np.sqrt(len(kept))
    return {
        "error": distances.mean(),
        "mc_error": spread,
        "bias": np.linalg.norm(kept.mean(axis=0)),
        "failed": len(gaps) - len(kept),
    }


def _named(methods: Methods) -> dict[str, Loss]:
    """The records by name; a name that recurs is numbered."""
    named: dict[str, Loss] = {}
    listed: Any = (
        methods if np.iterable(methods) and not isinstance(methods, str) else [methods] * (methods is not None)
    )
    for method in listed:
        record = find_loss(method)
        named[record.name if record.name not in named else f"{record.name} ({len(named) + 1})"] = record
    if not named:
        raise DataError("`methods` needs at least one method.")
    return named
