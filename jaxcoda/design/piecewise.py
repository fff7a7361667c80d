"""JAX twins of formulaic's stateful transforms.

`scale`, `poly` and the splines are polynomials between their stored knots, so a twin is found by evaluating formulaic
itself at a few points of each piece.
"""

import ast
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.design.expressions import as_columns, evaluate, parsed
from jaxcoda.design.factors import Factor
from jaxcoda.design.formula import ALIAS
from jaxcoda.design.operations import AFFINE, STATEFUL, transform


class Piecewise(eqx.Module):
    """Polynomials in (x - middle) / half, one between each pair of `breaks` and one beyond either end."""

    breaks: Float[np.ndarray, " m"]
    middle: Float[np.ndarray, " m+1"]
    half: Float[np.ndarray, " m+1"]
    coef: Float[np.ndarray, "m+1 degree+1 c"]
    cyclic: bool = eqx.field(static=True)

    def __call__(self, x: Array) -> Float[Array, " c"]:
        low, high = self.breaks[0], self.breaks[-1]
        # The data's extremes are knots, and XLA's log(x) can differ from NumPy's in the last place.
        slack = 1e-14 * (abs(low) + abs(high))
        if self.cyclic:
            x = jnp.where((x < low - slack) | (x > high + slack), low + (x - low) % (high - low), x)
        piece = jnp.sum(x >= self.breaks[:-1] - slack) + (x > high + slack)
        t = (x - jnp.asarray(self.middle)[piece]) / jnp.asarray(self.half)[piece]
        total = jnp.zeros(self.coef.shape[-1])
        for coefficients in jnp.asarray(self.coef)[piece]:
            total = total * t + coefficients
        return total


def function(node: ast.AST) -> str:
    """The name of the function that a node calls, or ""."""
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def constant(node: ast.expr) -> Any:
    """The value of a node that reads no variable."""
    return evaluate(ast.unparse(node), ast.unparse(node), {}, {})


def has_twin(node: Any, top: bool) -> bool:
    """Whether a node is a continuous stateful transform of its first argument. A basis must be the whole factor."""
    name = function(node)
    if name not in (STATEFUL if top else AFFINE) or not node.args:
        return False
    if ALIAS.search(" ".join(map(ast.unparse, [*node.args[1:], *node.keywords]))):
        return False
    args, keywords = _options(node)
    return name != "bs" or keywords.get("degree", args[2] if len(args) > 2 else 3) > 0


def interpolate(call: ast.Call, factor: Factor) -> Piecewise:
    """The pieces of one stateful transform, from its values at Chebyshev points."""
    name, state = function(call), factor.state[ast.unparse(call)]
    args, keywords = _options(call)

    def at(x: np.ndarray) -> np.ndarray:
        return as_columns(transform(name, x, args, keywords, state, learn=False)).T

    if "knots" in state:
        breaks = np.unique(np.asarray(state["knots"], float))
    else:
        low, high = factor.ranges[ast.unparse(call)]
        breaks = np.array([low, high if high > low else low + 1])
    if name == "bs":
        degree = int(np.sum(np.asarray(state["knots"]) == breaks[-1])) - 1
    else:
        degree = 1 if name in AFFINE else len(factor.names(False)) if name == "poly" else 3
    nodes = np.cos(np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1))
    edges = np.r_[2 * breaks[0] - breaks[1], breaks, 2 * breaks[-1] - breaks[-2]]
    middle, half = (edges[1:] + edges[:-1]) / 2, np.diff(edges) / 2
    values = {i: at(middle[i] + half[i] * nodes) for i in range(1, len(breaks))}
    for beyond, within in ((0, 1), (len(breaks), len(breaks) - 1)):
        try:
            values[beyond] = at(middle[beyond] + half[beyond] * nodes)
        except ValueError:
            values[beyond] = np.full_like(values[within], np.nan)
        if np.isnan(values[beyond]).any():  # the host refuses rows out there, so only rounding can reach this piece
            values[beyond], middle[beyond], half[beyond] = values[within], middle[within], half[within]
    coef = np.linalg.solve(np.vander(nodes), np.stack([values[i] for i in range(len(middle))]))
    cyclic = bool(state.get("cyclic")) and keywords.get("extrapolation", "extend") == "extend"
    return Piecewise(breaks, middle, half, coef, cyclic)


def check_learned(call: str, state: dict[Any, Any]) -> None:
    """Try a transform on one value, which fails if its state is not whole."""
    node: Any = parsed(call)
    x = np.array([state.get("lower_bound", 0.0)], float)
    columns = {key: x for key in state if isinstance(key, int)}  # as in scale(bs(x, 4))
    with np.errstate(all="ignore"):
        transform(function(node), columns or x, *_options(node), state, learn=False)


def _options(call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
    return [constant(node) for node in call.args[1:]], {str(word.arg): constant(word.value) for word in call.keywords}
