"""Aitchison's geometry of the simplex, as pure jitted functions.

Parts lie on the last axis and leading axes broadcast. Only shapes are checked: a zero part gives an infinite
log-ratio. Bases are NumPy arrays of shape (D, D - 1), so they are constants under `jit`. Parts are
matched by position, so a labeled table is refused: `jaxcoda.clr`, `jaxcoda.balances` and their kin take those.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, Literal, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.errors import DataError
from jaxcoda.special import array_settings, centered, softmax

Space = Literal["clr", "alr", "ilr"]
P = ParamSpec("P")
T = TypeVar("T")


def _on_arrays(fn: Callable[P, T]) -> Callable[P, T]:
    """Refuse arguments whose labels would be lost, and multiply in full precision, which a GPU does not by default."""
    names = list(inspect.signature(fn).parameters)

    @wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        for name, given in (*zip(names, args, strict=False), *kwargs.items()):
            if isinstance(given, Mapping) or any(hasattr(given, label) for label in ("columns", "iloc", "coords")):
                raise DataError(
                    f"simplex.{fn.__name__} goes by position, and would drop the labels of `{name}`. Give an array in "
                    "the parts' order, or use the functions for tables: jaxcoda.balances, ilr, clr, alr and closure."
                )
        with array_settings():
            return fn(*args, **kwargs)

    return call


@_on_arrays
@jax.jit
def closure(x: Float[Array, "... D"]) -> Float[Array, "... D"]:
    """Rescale each row to sum to 1.

    >>> print(closure(np.array([1.0, 1.0, 2.0])))
    [0.25 0.25 0.5 ]
    """
    return x / jnp.sum(x, axis=-1, keepdims=True)


@_on_arrays
@jax.jit
def perturb(x: Float[Array, "... D"], y: Float[Array, "... D"]) -> Float[Array, "... D"]:
    """The simplex's addition: closure(x y)."""
    return closure(x * y)


@_on_arrays
@jax.jit
def difference(x: Float[Array, "... D"], y: Float[Array, "... D"]) -> Float[Array, "... D"]:
    """The simplex's subtraction: closure(x / y)."""
    return closure(x / y)


@_on_arrays
@jax.jit
def power(x: Float[Array, "... D"], a: Float[Array, "..."] | float) -> Float[Array, "... D"]:
    """The simplex's multiplication by a scalar: closure(x^a). `a` broadcasts against the leading axes."""
    return clr_inv(_scaled_logs(x, a))


@_on_arrays
@jax.jit
def inner(x: Float[Array, "... D"], y: Float[Array, "... D"]) -> Float[Array, "..."]:
    """Aitchison's inner product: clr(x) . clr(y)."""
    return jnp.sum(clr(x) * clr(y), axis=-1)


@_on_arrays
@jax.jit
def norm(x: Float[Array, "... D"]) -> Float[Array, "..."]:
    """Aitchison's norm: the length of clr(x)."""
    return _length(clr(x))


@_on_arrays
@jax.jit
def distance(x: Float[Array, "... D"], y: Float[Array, "... D"]) -> Float[Array, "..."]:
    """Aitchison's distance: the length of clr(x) - clr(y)."""
    return _length(clr(x) - clr(y))


@_on_arrays
@jax.jit
def clr(x: Float[Array, "... D"]) -> Float[Array, "... D"]:
    """Centered log-ratios: log x less its mean over the parts."""
    return centered(jnp.log(x), axis=-1)


@_on_arrays
@jax.jit
def clr_inv(z: Float[Array, "... D"]) -> Float[Array, "... D"]:
    """The composition with centered log-ratios `z`: the softmax."""
    return softmax(z * 1.0, axis=-1)[1]


@_on_arrays
@partial(jax.jit, static_argnames="reference")
def alr(x: Float[Array, "... D"], reference: int = -1) -> Float[Array, "... D-1"]:
    """Additive log-ratios: the log of every other part over the part at position `reference`."""
    logs, at = jnp.log(x), _position(reference, x.shape[-1])
    return jnp.delete(logs, at, axis=-1) - logs[..., at, None]


@_on_arrays
@partial(jax.jit, static_argnames="reference")
def alr_inv(z: Float[Array, "... D-1"], reference: int = -1) -> Float[Array, "... D"]:
    """The composition with additive log-ratios `z`."""
    at = _position(reference, z.shape[-1] + 1)
    return clr_inv(jnp.concatenate([z[..., :at], jnp.zeros_like(z[..., :1]), z[..., at:]], axis=-1))


@_on_arrays
@jax.jit
def ilr(x: Float[Array, "... D"], basis: Float[Array, "D D-1"] | None = None) -> Float[Array, "... D-1"]:
    """Isometric log-ratios: clr(x) in an orthonormal basis, by default Helmert's."""
    return clr(x) @ (helmert_basis(x.shape[-1]) if basis is None else basis)


@_on_arrays
@jax.jit
def ilr_inv(z: Float[Array, "... D-1"], basis: Float[Array, "D D-1"] | None = None) -> Float[Array, "... D"]:
    """The composition with isometric log-ratios `z`."""
    return clr_inv(z @ (helmert_basis(z.shape[-1] + 1) if basis is None else basis).T)


@_on_arrays
def partition_basis(signs: Any) -> Float[np.ndarray, "D D-1"]:
    """The balances of a sequential binary partition.

    `signs` is D x (D - 1), or its transpose. Each balance sets the parts marked +1 against those marked -1.

    >>> partition_basis([[1, 1], [1, -1], [-1, 0]]).round(2)
    array([[ 0.41,  0.71],
           [ 0.41, -0.71],
           [-0.82,  0.  ]])
    """
    signs = np.asarray(signs, dtype=float)
    if signs.ndim != 2 or abs(signs.shape[0] - signs.shape[1]) != 1:
        raise ValueError(f"A partition of D parts needs D x (D - 1) signs, not shape {signs.shape}.")
    basis = balance_contrasts(signs if signs.shape[0] > signs.shape[1] else signs.T)
    if not np.allclose(basis.T @ basis, np.eye(basis.shape[1])):
        raise ValueError("The signs are no sequential binary partition: each balance must split one earlier group.")
    return basis


@_on_arrays
def balance_contrasts(signs: Float[np.ndarray, "D k"]) -> Float[np.ndarray, "D k"]:
    """The unit vectors in clr space that set the parts marked +1 against those marked -1, in each column of signs."""
    above, below = (signs > 0).sum(axis=0), (signs < 0).sum(axis=0)
    if not (above.all() and below.all()):
        raise ValueError("Each balance needs a part marked +1 and a part marked -1.")
    return ((signs > 0) / above - (signs < 0) / below) * np.sqrt(above * below / (above + below))


def helmert_basis(D: int) -> Float[np.ndarray, "D D-1"]:
    """The default basis: coordinate j sets the first j parts against part j + 1, as in `scipy.linalg.helmert`."""
    j = np.arange(1, D)
    return (np.triu(np.ones((D, D - 1))) - np.eye(D, D - 1, -1) * j) / np.sqrt(j * (j + 1))


def pivot_basis(D: int) -> Float[np.ndarray, "D D-1"]:
    """Pivot coordinates: coordinate j sets part j against all later parts."""
    return -helmert_basis(D)[::-1, ::-1]


@_on_arrays
@jax.jit
def center(x: Float[Array, "... n D"], weights: Float[Array, " n"] | None = None) -> Float[Array, "... D"]:
    """The closed geometric mean of the rows."""
    return clr_inv(jnp.average(clr(x), axis=-2, weights=weights))


@_on_arrays
@jax.jit
def variation(x: Float[Array, "... n D"], weights: Float[Array, " n"] | None = None) -> Float[Array, "... D D"]:
    """The sample variance of every log-ratio log(x_i / x_j). Its divisor is n - 1, or sum(w) - sum(w^2) / sum(w)."""
    z = clr(x)
    w = closure(jnp.ones(x.shape[-2], z.dtype) if weights is None else weights)
    z -= (w @ z)[..., None, :]
    covariance = (w * z.mT) @ z / (1 - w @ w)
    variance = jnp.diagonal(covariance, axis1=-2, axis2=-1)
    return variance[..., :, None] + variance[..., None, :] - 2 * covariance


@_on_arrays
@jax.jit
def apply_matrix(B: Float[Array, "... E D"], x: Float[Array, "... D"]) -> Float[Array, "... E"]:
    """A linear map between simplices: clr_inv(B clr(x))."""
    return clr_inv(jnp.einsum("...ed,...d->...e", B, clr(x)))


@_on_arrays
@partial(jax.jit, static_argnames=("D", "m"))
def vertex(D: int, m: int) -> Float[Array, " D"]:
    """The direction toward part `m`: closure(1, ..., e, ..., 1)."""
    return clr_inv(jnp.zeros(D).at[_position(m, D)].set(1))


@_on_arrays
@jax.jit
def path(x: Float[Array, "... D"], u: Float[Array, "... D"], h: Float[Array, "..."] | float) -> Float[Array, "... D"]:
    """The point `h` steps from `x` in direction `u`: closure(x u^h), Dargel and Thomas-Agnan's (11)."""
    return clr_inv(jnp.log(x) + _scaled_logs(u, h))


@_on_arrays
def transition(D: int, source: Space, target: Space, *, reference: int = -1, basis: Any = None) -> Any:
    """The matrix M for which `coordinates @ M` turns `source` coordinates of D parts into `target` coordinates."""
    at, centering = _position(reference, D), np.eye(D) - 1 / D
    basis = helmert_basis(D) if basis is None else basis
    to_clr = {"clr": centering, "alr": np.delete(centering, at, axis=0), "ilr": basis.T}
    from_clr = {"clr": np.eye(D), "alr": np.delete(np.eye(D) - np.eye(D)[:, [at]], at, axis=1), "ilr": basis}
    if source not in to_clr or target not in from_clr:
        raise ValueError(f"The spaces are 'clr', 'alr' and 'ilr', not {source!r} and {target!r}.")
    return to_clr[source] @ from_clr[target]


@_on_arrays
@partial(jax.jit, static_argnames=("source", "target", "reference", "covariate"))
def convert_coefficients(
    coef: Float[Array, "... S"],
    source: Space,
    target: Space,
    *,
    reference: int = -1,
    basis: Float[Array, "D D-1"] | None = None,
    covariate: bool = False,
) -> Float[Array, "... T"]:
    """Re-express coefficients whose last axis runs over the coordinates of a composition.

    The response's axis converts like a point. A covariate's axis (`covariate=True`) converts by the inverse
    transpose, so that coefficients times coordinates stay the same.
    """
    return coef @ _coefficient_map(coef.shape[-1], source, target, reference, basis, covariate)


@_on_arrays
@partial(jax.jit, static_argnames=("source", "target", "terms", "reference", "covariate"))
def convert_covariance(
    cov: Float[Array, "kS kS"],
    source: Space,
    target: Space,
    *,
    terms: int = 1,
    reference: int = -1,
    basis: Float[Array, "D D-1"] | None = None,
    covariate: bool = False,
) -> Float[Array, "kT kT"]:
    """The covariance of `convert_coefficients(coef).ravel()` from that of `coef.ravel()`, for `terms` rows."""
    size = cov.shape[-1] // terms
    change = _coefficient_map(size, source, target, reference, basis, covariate)
    converted = jnp.einsum("isjt,su,tv->iujv", cov.reshape(terms, size, terms, size), change, change)
    return converted.reshape(terms * change.shape[1], -1)


def _coefficient_map(size: int, source: Space, target: Space, reference: int, basis: Any, covariate: bool) -> Any:
    D = size if source == "clr" else size + 1
    if covariate:
        return transition(D, target, source, reference=reference, basis=basis).T
    return transition(D, source, target, reference=reference, basis=basis)


def _position(index: int, D: int) -> int:
    if not -D <= index < D:
        raise ValueError(f"There is no part at position {index} among {D} parts.")
    return index % D


def _scaled_logs(x: Float[Array, "... D"], a: Float[Array, "..."] | float) -> Float[Array, "... D"]:
    return jnp.asarray(a)[..., None] * jnp.log(x)


def _length(z: Float[Array, "... D"]) -> Float[Array, "..."]:
    """The Euclidean length, whose gradient at 0 is 0 and not NaN."""
    squares = jnp.sum(z * z, axis=-1)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))
