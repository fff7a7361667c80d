"""The design row as a JAX function of a row's raw variables, so that elasticities can differentiate through it.

JAX cannot trace formulaic's transforms. Arithmetic and elementwise functions have direct twins. Every stateful
transform (`scale`, `poly`, the splines) is a polynomial between its stored knots, so its twin is found by
evaluating formulaic itself at a few points of each piece. Any other factor is encoded on the host and held fixed.
"""

import ast
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxcoda.design.factors import NAMESPACE, Composition, Numeric, Variables, as_columns, evaluate
from jaxcoda.design.formula import ALIAS, Source
from jaxcoda.design.matrix import Block, Design, product

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_ELEMENTWISE = (
    *("log", "log2", "log10", "log1p", "exp", "exp2", "expm1", "sqrt", "cbrt", "square", "power", "reciprocal"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arctanh", "hypot"),
    *("abs", "absolute", "maximum", "minimum", "clip", "deg2rad", "radians", "logaddexp"),
)
_FUNCTIONS: dict[str, Any] = {
    **{prefix + name: getattr(jnp, name) for name in _ELEMENTWISE for prefix in ("", "np.")},
    "I": lambda x: x,
}
_CONSTANTS = {"np.pi": np.pi, "np.e": np.e}
_PIECEWISE = ("scale", "center", "standardize", "poly", "bs", "cr", "cs", "cc")


class Piecewise(NamedTuple):
    """Polynomials in (x - middle) / half, one between each pair of `breaks` and one beyond either end."""

    breaks: Float[np.ndarray, " m"]
    middle: Float[np.ndarray, " m+1"]
    half: Float[np.ndarray, " m+1"]
    coef: Float[np.ndarray, "m+1 degree+1 c"]

    def __call__(self, x: Array, cyclic: bool) -> Float[Array, " c"]:
        if cyclic:
            x = self.breaks[0] + (x - self.breaks[0]) % (self.breaks[-1] - self.breaks[0])
        piece = jnp.sum(x >= self.breaks[:-1]) + (x > self.breaks[-1])
        t = (x - jnp.asarray(self.middle)[piece]) / jnp.asarray(self.half)[piece]
        total = jnp.zeros(self.coef.shape[-1])
        for coefficients in jnp.asarray(self.coef)[piece]:
            total = total * t + coefficients
        return total


class RowMap(eqx.Module):
    """The function from one row of `inputs` to its design row. Designs of the same form share compiled code."""

    pieces: dict[str, Piecewise]
    sources: tuple[tuple[str, Source], ...] = eqx.field(static=True)
    blocks: tuple[Block, ...] = eqx.field(static=True)
    traced: frozenset[str] = eqx.field(static=True)

    @classmethod
    def of(cls, design: Design, variables: Variables) -> "RowMap":
        """The map of a design, given the variables of the rows that it was learned on."""
        pieces: dict[str, Piecewise] = {}
        traced = set()
        for expression, factor in design.factors.items():
            tree = _parsed(expression)
            kinds = {alias: source.kind for alias, source in design.names.used(expression).items()}
            readable = all(kind != "column" or alias in design.numeric for alias, kind in kinds.items())
            if isinstance(factor, Composition) or (isinstance(factor, Numeric) and readable and _traceable(tree)):
                traced.add(expression)
                calls = [node for node in ast.walk(tree) if _function(node) in _PIECEWISE]
                pieces |= {ast.unparse(call): _interpolate(call, factor, variables) for call in calls}  # type: ignore[arg-type]
        aliases = {alias for expression in traced for alias in ALIAS.findall(expression)}
        sources = tuple(item for item in design.names.sources.items() if item[0] in aliases)
        return cls(pieces, sources, tuple(design.blocks), frozenset(traced))

    def inputs(self, design: Design, variables: Variables, index: pd.Index) -> dict[str, np.ndarray]:
        """What the map reads, with rows on the first axis: raw variables by alias, and the factors held fixed."""
        inputs = {alias: np.asarray(variables[alias], float).T for alias, _ in self.sources}
        for name, reduced in {factor for block in self.blocks for factor in block.factors}:
            if name not in self.traced:
                inputs[f"{name} {reduced}"] = design.factors[name].encode(variables, index, reduced).T
        return inputs

    def __call__(
        self, inputs: Mapping[str, Array], log_scale: Mapping[str, Any] = {}, shift: Mapping[str, Any] = {}
    ) -> Float[Array, " c"]:
        """The design row, after each named column has become column x exp(log_scale) + shift. Totals stay fixed."""

        def moved(value: Array, column: str) -> Array:
            value = value * jnp.exp(log_scale[column]) if column in log_scale else value
            return value + shift[column] if column in shift else value

        values = {}
        for alias, source in self.sources:
            if source.kind == "composition":
                amounts = inputs[alias]
                if any(column in log_scale or column in shift for column in source.columns):
                    amounts = jnp.stack([moved(amounts[j], column) for j, column in enumerate(source.columns)])
                values[alias] = jnp.log(amounts) - jnp.mean(jnp.log(amounts))
            else:
                values[alias] = moved(inputs[alias], source.name) if source.kind == "column" else inputs[alias]

        def encode(name: str, reduced: bool) -> Array:
            if name not in self.traced:
                return inputs[f"{name} {reduced}"]
            return jnp.atleast_1d(self._value(_parsed(name), values))[int(reduced) :]

        return jnp.concatenate([jnp.atleast_1d(product(block, encode)) for block in self.blocks])

    def _value(self, node: Any, values: Mapping[str, Array]) -> Any:
        if isinstance(node, ast.Name):
            return values[node.id]
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Attribute):
            return _CONSTANTS[ast.unparse(node)]
        if isinstance(node, ast.UnaryOp):
            return _OPERATORS[type(node.op)](self._value(node.operand, values))
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](self._value(node.left, values), self._value(node.right, values))
        if (name := _function(node)) in _PIECEWISE:
            return self.pieces[ast.unparse(node)](jnp.reshape(self._value(node.args[0], values), ()), name == "cc")
        return _FUNCTIONS[name](*(self._value(argument, values) for argument in node.args))


def _parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _function(node: ast.AST) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def _traceable(node: Any, top: bool = True) -> bool:
    if isinstance(node, ast.Name):
        return bool(ALIAS.fullmatch(node.id))
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float | None)
    if isinstance(node, ast.Attribute):
        return ast.unparse(node) in _CONSTANTS
    if isinstance(node, ast.UnaryOp | ast.BinOp):
        operands = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
        return type(node.op) in _OPERATORS and all(_traceable(operand, False) for operand in operands)
    if (name := _function(node)) in _PIECEWISE:
        options = " ".join(map(ast.unparse, [*node.args[1:], *node.keywords]))
        fixed = bool(node.args) and not ALIAS.search(options) and (top or name in _PIECEWISE[:3])
        return fixed and _traceable(node.args[0], False)
    return name in _FUNCTIONS and not node.keywords and all(_traceable(argument, False) for argument in node.args)


def _interpolate(call: ast.Call, factor: Numeric, variables: Variables) -> Piecewise:
    """The pieces of one stateful transform, from its values at Chebyshev points."""
    name, state = _function(call), factor.state.get(ast.unparse(call), {})
    args = [_constant(node) for node in call.args[1:]]
    keywords = {str(keyword.arg): _constant(keyword.value) for keyword in call.keywords}

    def transform(x: np.ndarray) -> np.ndarray:
        return as_columns(NAMESPACE[name](x, *args, **keywords, _state=dict(state))).T

    if "knots" in state:
        breaks = np.unique(state["knots"])
    else:
        seen = as_columns(evaluate(ast.unparse(call.args[0]), factor.label, variables, factor.state))
        breaks = np.array([seen.min(), seen.max() if seen.max() > seen.min() else seen.min() + 1])
    degree = {"poly": len(factor.names(False)), "bs": np.sum(state.get("knots", 0) == breaks[-1]) - 1}.get(name, 3)
    degree = 1 if name in _PIECEWISE[:3] else degree
    nodes = np.cos(np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1))
    edges = np.r_[2 * breaks[0] - breaks[1], breaks, 2 * breaks[-1] - breaks[-2]]
    middle, half = (edges[1:] + edges[:-1]) / 2, np.diff(edges) / 2
    coef: dict[int, np.ndarray] = {}
    for i in (*range(1, len(breaks)), 0, len(breaks)):
        try:
            values = transform(middle[i] + half[i] * nodes)
        except ValueError:  # the transform refuses points beyond its bounds, so the host has refused such rows
            values = np.zeros((degree + 1, coef[1].shape[1]))
        coef[i] = np.linalg.solve(np.vander(nodes), np.nan_to_num(values))
    return Piecewise(breaks, middle, half, np.stack([coef[i] for i in range(len(middle))]))


def _constant(node: ast.expr) -> Any:
    return evaluate(ast.unparse(node), ast.unparse(node), {}, {})
