"""The covariance that a file holds, and how a fit's is reduced to that and written."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxcoda.errors import DataError, warn
from jaxcoda.estimation.covariance import Covariance, Errors
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.coefficients import stacked
from jaxcoda.inference.weak import Weakness
from jaxcoda.models import Model
from jaxcoda.runtime.parameters import count, positions, unflatten
from jaxcoda.special import centered
from jaxcoda.storage.parameters import Arrays, checked, read_vectors, write_vectors
from jaxcoda.storage.stored import ByCoefficient, ByUnit, LevelNoise, StoredCovariance

_SPANS = ("units", "rest", "borrowed", "doubt", "probes")


def without_rows(estimate: Estimate, covariance: Covariance, for_effects: bool) -> StoredCovariance:
    """The same errors of the coefficients, from a root that depends on the covariance matrix alone.

    It covers any absorbed effects only `for_effects`, and only if they are few enough.
    """

    def coefficients(vectors: np.ndarray) -> np.ndarray:
        own: Any = estimate.spec.precision and unflatten(estimate.model, vectors).dispersion
        return np.hstack([stacked(estimate, vectors), *([] if own is None else [own.coef[..., 0]])])

    def effects(vectors: np.ndarray) -> np.ndarray:
        own = np.concatenate(unflatten(estimate.model, vectors).absorbed.effects, axis=1)
        return (centered(own, axis=-1) if own.shape[-1] > 1 else own).reshape(len(vectors), -1)

    levels: tuple[LevelNoise, ...] = ()
    if isinstance(covariance, StoredCovariance):
        covariance, levels = dataclasses.replace(covariance, levels=()), covariance.levels
    whole = covariance
    with contextlib.suppress(DataError):
        wanted = count(estimate.model) + 1 if estimate.model.absorbed is None else sys.maxsize
        whole = covariance.for_many(wanted) if for_effects else covariance
    root, known = _root(whole), [(coefficients, covariance)]
    if for_effects and np.isnan(root).any():
        warn(
            "Without its rows, a fit with so many levels keeps the errors of its coefficients only. Its predictions "
            "and effects will have none."
        )
    elif for_effects and estimate.model.absorbed is not None and not levels:
        known.append((effects, whole))
    found = [own.errors(read(own.directions())) for read, own in known]
    errors, loadings = Errors.joined(found, (-1,)), np.hstack([read(root) for read, _ in known])
    length = np.hypot.reduce(np.abs(loadings), axis=0) + 1e-300
    facts, kept = np.array([errors.design_df, errors.df, errors.pooled, errors.std_error / length]), length > 1e-300
    by_coefficient = ByCoefficient((loadings / length).T[kept], facts[:, kept])
    return StoredCovariance(root, None, len(root), (by_coefficient,), levels, df=covariance.df)


def _root(covariance: Covariance) -> np.ndarray:
    """It is NaN in the parameters that it does not cover."""
    directions = covariance.directions()
    covered = np.isfinite(directions).all(axis=0) & (directions.any(axis=0) | (not covariance.needs_jacobian(False)))
    try:
        found = covariance.root(directions[:, covered])
    except DataError:  # too large
        return np.full((1, len(covered)), np.nan)
    found = np.linalg.svd(found / (np.abs(found).max(axis=0, initial=0) + 1e-300), full_matrices=False)[0].T @ found
    root = np.full((max(len(found), 1), len(covered)), np.nan)
    root[: len(found), covered] = found
    return root


def write_covariance(covariance: StoredCovariance, model: Model) -> tuple[dict[str, Any], Arrays]:
    """All but the bootstrap's draws."""
    arrays, freedoms = {} if covariance.mix is None else {"mix": covariance.mix}, list[dict[str, Any]]()
    for i, freedom in enumerate(covariance.judges):
        arrays[f"freedom_{i}/loadings"] = freedom.loadings
        if isinstance(freedom, ByCoefficient):
            arrays[f"freedom_{i}/known"] = freedom.known
            freedoms.append({"kind": "coefficients"})
        else:
            arrays[f"freedom_{i}/starts"] = freedom.starts
            spans = {name: [getattr(freedom, name).start, getattr(freedom, name).stop] for name in _SPANS}
            freedoms.append({"kind": "units", **spans, "rest_df": float(freedom.rest_df)})
    form: dict[str, Any] = {
        "rank": int(covariance.rank),
        "df": float(covariance.df),
        "freedoms": freedoms,
        "levels": [],
    }
    for i, noise in enumerate(covariance.levels):
        form["levels"].append(
            {"first": _place(model, noise.start), "count": len(noise.root), "width": noise.root.shape[1]}
        )
        for name in ("root", "doubt"):
            arrays |= write_vectors(f"levels_{i}/{name}", model, noise.changes(getattr(noise, name), count(model)))
    arrays |= write_vectors("basis", model, covariance.basis)
    return form, {f"covariance/{name}": array for name, array in arrays.items()}


def read_covariance(form: dict[str, Any], arrays: Mapping[str, np.ndarray], model: Model) -> StoredCovariance:
    own = {name.removeprefix("covariance/"): array for name, array in arrays.items()}
    freedoms: list[Any] = []
    for i, entry in enumerate(form["freedoms"]):
        loadings = own[f"freedom_{i}/loadings"]
        if entry["kind"] == "coefficients":
            freedoms.append(ByCoefficient(loadings, own[f"freedom_{i}/known"]))
        else:
            spans: Any = {name: slice(*entry[name]) for name in _SPANS}
            rest = {"rest_df": entry["rest_df"], "loadings": loadings, "starts": own[f"freedom_{i}/starts"]}
            freedoms.append(ByUnit(**spans, **rest))
    levels = []
    for i, entry in enumerate(form["levels"]):
        start, shape = _start(model, **entry["first"]), (entry["count"], entry["width"], -1)
        vectors = (read_vectors(f"levels_{i}/{name}", model, own) for name in ("root", "doubt"))
        root, doubt = (a[:, start : start + shape[0] * shape[1]].T.reshape(shape) for a in vectors)
        levels.append(LevelNoise(start, root, doubt, start < model.dense.coef.size))
    basis = read_vectors("basis", model, own)
    covariance = StoredCovariance(basis, own.get("mix"), form["rank"], tuple(freedoms), tuple(levels), df=form["df"])
    covariance.errors(covariance.directions()[:, :1])  # pieces that do not fit together fail here
    return covariance


def write_weakness(weakness: Weakness, model: Model) -> Arrays:
    arrays = {f"weakness/{name}": getattr(weakness, name) for name in Weakness._fields[1:]}
    return arrays | write_vectors("weakness/moves", model, weakness.moves)


def read_weakness(arrays: Mapping[str, np.ndarray], model: Model) -> Weakness:
    d = len(moves := read_vectors("weakness/moves", model, arrays))
    shapes = zip(Weakness._fields[1:], [(d, d), (d + 1, d + 1), (d + 1,)], strict=True)
    return Weakness(moves, *(checked(arrays, f"weakness/{name}", shape) for name, shape in shapes))


def _place(model: Model, start: int) -> dict[str, int]:
    """A position in the parameter vector, as a row-level column or as an absorbed factor."""
    if start < model.dense.coef.size:
        return {"column": start // model.dense.coef.shape[1]}
    return {"factor": [at[0, 0] for at in positions(model).absorbed.effects].index(start)}


def _start(model: Model, column: int = 0, factor: int | None = None) -> int:
    return (
        column * model.dense.coef.shape[1] if factor is None else int(positions(model).absorbed.effects[factor][0, 0])
    )
