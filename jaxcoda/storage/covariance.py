"""A `Covariance` as named arrays: whole, or without anything that belongs to one row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.covariance.record import Covariance, Freedom, LevelNoise
from jaxcoda.estimate import Estimate
from jaxcoda.models import Model
from jaxcoda.parameters import count, positions, unflatten
from jaxcoda.storage.parameters import Arrays, read_vectors, write_vectors
from jaxcoda.tables.coefficients import stacked

_SPANS = ("units", "rest", "borrowed", "doubt", "probes")


class Interpolated(NamedTuple):
    """Stands in for `Freedom` where the units' influences are gone.

    A quantity gets the harmonic mean of the coefficients' degrees of freedom, with the weights (r^2 / (1 - r^2))^2
    for its correlations r with them. So each coefficient keeps its own.

    Attributes:
        loadings: Each coefficient's changes along the root, scaled to length 1.
        known: Its degrees of freedom by the design alone, those in use, and the borrowed fraction of its variance.
    """

    loadings: Float[np.ndarray, "K r"]
    known: Float[np.ndarray, "3 K"]

    def __call__(self, stack: np.ndarray, variance: np.ndarray, doubt: np.ndarray) -> tuple[np.ndarray, ...]:
        own = np.maximum(np.sum(stack**2, axis=0), 1e-150)
        squares = (self.loadings @ (stack / np.sqrt(own))) ** 2
        weights = (squares / np.maximum(1 - squares, 1e-12)) ** 2
        means = np.vstack([1 / self.known[:2], self.known[2]]) @ weights / (weights.sum(axis=0) + 1e-300)
        expected, seen = means[:2] * (own / (own + variance)) ** 2 + (doubt / (own + variance)) ** 2
        return expected, seen, means[2] * own


def without_rows(estimate: Estimate, covariance: Covariance) -> Covariance:
    """The same errors, from a root that depends on the covariance matrix alone."""
    root = (covariance.basis if covariance.mix is None else covariance.mix)[: covariance.rank]
    root = np.linalg.svd(root / (np.linalg.norm(root, axis=0) + 1e-300), full_matrices=False)[0].T @ root
    root = root if covariance.mix is None else root @ covariance.basis

    def coefficients(vectors: np.ndarray) -> np.ndarray:
        own: Any = estimate.spec.precision and unflatten(estimate.model, vectors).dispersion
        return np.hstack([stacked(estimate, vectors), *([] if own is None else [own.coef[..., 0]])])

    freedoms: Any = ()
    if covariance.freedoms:
        _, df, design_df, borrowed = covariance.replace(levels=()).measure(coefficients(covariance.basis))
        loadings = coefficients(root) / (np.linalg.norm(coefficients(root), axis=0) + 1e-300)
        freedoms = (Interpolated(loadings.T, np.array([design_df, df, borrowed])),)
    return covariance.replace(basis=root, mix=None, rank=len(root), freedoms=freedoms)


def write_covariance(covariance: Covariance, model: Model) -> tuple[dict[str, Any], Arrays]:
    """All but the bootstrap's draws."""
    arrays, freedoms = {} if covariance.mix is None else {"mix": covariance.mix}, list[dict[str, Any]]()
    for i, freedom in enumerate(covariance.freedoms):
        arrays[f"freedom_{i}/loadings"] = freedom.loadings
        if isinstance(freedom, Interpolated):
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
            arrays |= write_vectors(f"levels_{i}/{name}", model, noise.together(getattr(noise, name), count(model)))
    arrays |= write_vectors("basis", model, covariance.basis)
    return form, {f"covariance/{name}": array for name, array in arrays.items()}


def read_covariance(form: dict[str, Any], arrays: Mapping[str, np.ndarray], model: Model) -> Covariance:
    own = {name.removeprefix("covariance/"): array for name, array in arrays.items()}
    freedoms: list[Any] = []
    for i, entry in enumerate(form["freedoms"]):
        loadings = own[f"freedom_{i}/loadings"]
        if entry["kind"] == "coefficients":
            freedoms.append(Interpolated(loadings, own[f"freedom_{i}/known"]))
        else:
            spans: Any = {name: slice(*entry[name]) for name in _SPANS}
            rest = {"rest_df": entry["rest_df"], "loadings": loadings, "starts": own[f"freedom_{i}/starts"]}
            freedoms.append(Freedom(**spans, **rest))
    levels = []
    for i, entry in enumerate(form["levels"]):
        start, shape = _start(model, **entry["first"]), (entry["count"], entry["width"], -1)
        vectors = (read_vectors(f"levels_{i}/{name}", model, own) for name in ("root", "doubt"))
        levels.append(LevelNoise(start, *(a[:, start : start + shape[0] * shape[1]].T.reshape(shape) for a in vectors)))
    basis = read_vectors("basis", model, own)
    covariance = Covariance(basis, own.get("mix"), form["rank"], form["df"], tuple(freedoms), tuple(levels))
    covariance.measure(covariance.directions()[:, :1])  # pieces that do not fit together fail here
    return covariance


def _place(model: Model, start: int) -> dict[str, int]:
    """A position in the parameter vector, as a row-level column or as an absorbed factor."""
    if start < model.dense.coef.size:
        return {"column": start // model.dense.coef.shape[1]}
    return {"factor": [at[0, 0] for at in positions(model).absorbed.effects].index(start)}


def _start(model: Model, column: int = 0, factor: int | None = None) -> int:
    return (
        column * model.dense.coef.shape[1] if factor is None else int(positions(model).absorbed.effects[factor][0, 0])
    )
