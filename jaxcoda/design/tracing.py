"""The design row as a JAX function of a row's raw numbers, so that elasticities can differentiate through it.

JAX cannot trace formulaic's transforms. Arithmetic and elementwise functions have direct twins, and the stateful
transforms have piecewise polynomial ones. Any other factor, or piece of an expression, is evaluated on the host and
held fixed: the variables that it reads have no derivative.
"""

import ast
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxcoda.design import piecewise
from jaxcoda.design.blocks import Block, product
from jaxcoda.design.by_part import ByPartFactor
from jaxcoda.design.expressions import Variables, as_columns, evaluate, parsed
from jaxcoda.design.factors import Categorical, Factor, Numeric
from jaxcoda.design.formula import ALIAS
from jaxcoda.design.matrix import Design
from jaxcoda.design.moves import Slots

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
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
    *("abs", "absolute", "maximum", "minimum", "deg2rad", "radians", "logaddexp", "hypot"),
    *("add", "subtract", "multiply", "divide", "true_divide", "negative", "fabs", "fmax", "fmin"),
)
_FUNCTIONS: dict[str, Any] = {
    **{prefix + name: getattr(jnp, name) for name in _ELEMENTWISE for prefix in ("", "np.")},
    "exp10": lambda x: 10.0**x,
    "pow": operator.pow,
    "I": lambda x: x,
}
_METHODS: dict[str, tuple[Any, tuple[str, ...]]] = {
    **{name: (getattr(operator, name), ("other",)) for name in ("add", "sub", "mul", "truediv", "pow")},
    "div": (operator.truediv, ("other",)),
    "abs": (jnp.abs, ()),
    "clip": (jnp.clip, ("lower", "upper")),
    "where": (lambda x, cond, other: jnp.where(cond, x, other), ("cond", "other")),
    "mask": (lambda x, cond, other: jnp.where(cond, other, x), ("cond", "other")),
}
"""The twins of a column's methods, with their parameters."""
_BOUNDS = {"min": "lower", "a_min": "lower", "max": "upper", "a_max": "upper"}
_STEEP = (operator.pow, jnp.power, jnp.sqrt, jnp.cbrt, jnp.arcsin, jnp.arccos, jnp.arccosh)
"""The functions whose slope can be infinite where their value is finite."""


class RowMap(eqx.Module):
    """The function from one row of `inputs` to its design row. Designs of the same form share compiled code.

    Attributes:
        pieces: The twin of each stateful transform, by factor.
        constants: The value of each piece of an expression that reads no variable.
        slots: The raw numbers.
        blocks: The runs of the design columns that have one value for each row.
        by_part: The runs of by-part columns.
        varying: The factors that have a value for each part.
        held: What the host evaluates, as (factor, piece of its expression); the piece is "" for the whole factor.
        offsets: A block for each offset.
    """

    pieces: dict[str, dict[str, piecewise.Piecewise]]
    constants: tuple[tuple[str, float], ...] = eqx.field(static=True)
    slots: Slots = eqx.field(static=True)
    blocks: tuple[Block, ...] = eqx.field(static=True)
    by_part: tuple[Block, ...] = eqx.field(static=True)
    varying: tuple[str, ...] = eqx.field(static=True)
    held: tuple[tuple[str, str], ...] = eqx.field(static=True)
    offsets: tuple[Block, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, design: Design, variables: Variables) -> "RowMap":
        """The map of a design. It is the same for the `variables` of any valid rows."""
        slots, constants, held, varying = Slots.of(design), {}, [], []
        pieces: dict[str, dict[str, piecewise.Piecewise]] = {}
        for expression, factor in design.factors.items():
            own = variables
            if isinstance(factor, ByPartFactor):
                varying.append(expression)
                own, factor = factor.cells.variables(variables, factor.cells.counted(variables)), factor.inner
            nodes = [] if isinstance(factor, Categorical) else list(_nodes(parsed(expression), slots))
            texts = [ast.unparse(node) for node, role in nodes if role == "held"]
            if not nodes or nodes[0][1] == "held" or not all(_one_number(text, factor, own) for text in texts):
                held.append((expression, ""))
                continue
            held += [(expression, text) for text in texts]
            for node, role in nodes:
                if role == "constant":
                    constants[ast.unparse(node)] = np.asarray(piecewise.constant(node)).item()
                elif role == "stateful":
                    twin = piecewise.interpolate(node, factor)
                    pieces.setdefault(expression, {})[ast.unparse(node)] = twin
        by_part = () if design.by_part is None else design.by_part.blocks
        offsets = tuple(Block(name, ((name, False),), 1, range(0)) for name in design.offsets)
        layout = (tuple(design.blocks), by_part, tuple(varying), tuple(held), offsets)
        return cls(pieces, tuple(constants.items()), slots, *layout)

    def blockers(self, aliases: set[str]) -> list[str]:
        """The factors in which one of these variables has no derivative."""
        return [name for name, text in self.held if not aliases.isdisjoint(ALIAS.findall(text or name))]

    def inputs(self, design: Design, variables: Variables, index: pd.Index) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """What the map reads, with rows on the first axis: the raw numbers, and the values held fixed."""
        fixed, blocks = {}, self.blocks + self.by_part + self.offsets
        for name, text in self.held:
            factor = design.factors[name]
            if not text:
                for reduced in {reduced for block in blocks for used, reduced in block.factors if used == name}:
                    fixed[f"{name} {reduced}"] = factor.encode(variables, index, reduced)
            elif isinstance(factor, ByPartFactor):
                piece = functools.partial(_piece, text, factor.inner)
                fixed[f"{name} {text}"] = factor.cells.apply(piece, variables, index)[0]
            else:
                fixed[f"{name} {text}"] = _piece(text, factor, variables, index)[0]
        for name, factor in design.factors.items():
            if isinstance(factor, ByPartFactor):
                fixed[f"counted {name}"] = factor.cells.counted(variables)
        if design.absorbed:
            fixed["levels"] = design.levels(variables, index).astype(float)
        return self.slots.read(variables, index), {key: np.moveaxis(value, -1, 0) for key, value in fixed.items()}

    def __call__(self, numbers: Float[Array, " S"], fixed: dict[str, Array]) -> Float[Array, " c+qD+F"]:
        """The design row, as `Design.row` lays it out."""
        variables = {}
        for alias, source, span in self.slots.spans():
            if source.kind == "composition":
                variables[alias] = jnp.log(numbers[span]) - jnp.mean(jnp.log(numbers[span]))
            else:
                variables[alias] = numbers[span] if source.kind == "by_part" else numbers[span.start]

        def encode(name: str, reduced: bool) -> Array:
            if (name, "") in self.held:
                return fixed[f"{name} {reduced}"]
            known = {alias: variables[alias] for alias in ALIAS.findall(name) if alias in variables}
            known |= {text: fixed[f"{name} {text}"] for factor, text in self.held if factor == name}
            return self._factor(name, known, fixed.get(f"counted {name}"))[int(reduced) :]

        def encode_cells(name: str, reduced: bool) -> Array:
            return encode(name, reduced) if name in self.varying else encode(name, reduced)[:, None]

        columns = [jnp.atleast_1d(product(block, encode)) for block in self.blocks]
        columns += [product(block, encode_cells).ravel() for block in self.by_part]
        columns += [fixed["levels"]] if "levels" in fixed else []
        columns += [jnp.asarray(sum(product(block, encode) for block in self.offsets))] if self.offsets else []
        return jnp.concatenate(columns)

    def _factor(self, name: str, known: dict[str, Any], counted: Array | None) -> Array:
        """A factor's columns; for a by-part factor, those of each part, with 0 where it is not `counted`."""

        def value(known: dict[str, Any]) -> Array:
            return jnp.atleast_1d(self._value(parsed(name), dict(self.constants) | known, self.pieces.get(name, {})))

        if counted is None:
            return value(known)
        # The inner `where` keeps the NaN of a cell without a value out of reverse-mode derivatives.
        cells = {key: jnp.where(counted, values, 1.0) for key, values in known.items()}
        return jnp.where(counted[None], jax.vmap(value, out_axes=1)(cells), 0.0)

    def _value(self, node: Any, known: dict[str, Any], pieces: dict[str, piecewise.Piecewise]) -> Any:
        if (text := ast.unparse(node)) in known:
            return known[text]
        if text in pieces:
            return pieces[text](jnp.reshape(self._value(node.args[0], known, pieces), ()))
        fn, operands = _twin(node)
        arguments = [self._value(operand, known, pieces) for operand in operands.values()]
        return _at_rest(fn, arguments) if fn in _STEEP else fn(*arguments)


def _at_rest(fn: Callable[..., Array], arguments: list[Any]) -> Array:
    """`fn(*arguments)`, whose change is 0, and not 0 times infinity, where the arguments do not change."""
    moving = [i for i, argument in enumerate(arguments) if isinstance(argument, jax.Array)]

    def plain(*values: Array) -> Array:
        given = dict(zip(moving, values, strict=True))
        return fn(*(given.get(i, argument) for i, argument in enumerate(arguments)))

    def rule(values: tuple[Array, ...], changes: tuple[Array, ...]) -> tuple[Array, Array]:
        value, change = jax.jvp(plain, values, changes)
        return value, jnp.where(sum(map(jnp.abs, changes)) == 0, 0, change)

    guarded = jax.custom_jvp(plain)
    guarded.defjvp(rule)
    return guarded(*(arguments[i] for i in moving))


def _twin(node: Any) -> tuple[Any, dict[Any, ast.expr]]:
    """The JAX function of an operation with its operands in order, of which "cond" is a condition; or `None`."""
    if isinstance(node, ast.UnaryOp | ast.BinOp):
        operands = [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right]
        return _OPERATORS.get(type(node.op)), dict(enumerate(operands))
    if not isinstance(node, ast.Call):
        return None, {}
    name, func = piecewise.function(node), node.func
    if name == "np.where":
        return jnp.where, dict(zip(("cond", 1, 2), node.args, strict=False))
    if name in _FUNCTIONS:
        return None if node.keywords else _FUNCTIONS[name], dict(enumerate(node.args))
    if not isinstance(func, ast.Attribute) or func.attr not in _METHODS:
        return None, {}
    fn, parameters = _METHODS[func.attr]
    keys, operands = ("self", *parameters), node.args if name == "np.clip" else [func.value, *node.args]
    given = dict(zip(keys, operands, strict=False)) | {_BOUNDS.get(str(k.arg), k.arg): k.value for k in node.keywords}
    if func.attr == "clip":
        given = dict.fromkeys(parameters, ast.Constant(None)) | given
    return (fn, {key: given[key] for key in keys}) if set(given) == set(keys) else (None, {})


def _nodes(node: Any, slots: Slots, top: bool = True) -> Iterator[tuple[Any, str]]:
    """The nodes of an expression from the top down, each with how it is computed."""
    if not ALIAS.search(ast.unparse(node)):
        yield node, "held" if top or np.ndim(piecewise.constant(node)) else "constant"
    elif isinstance(node, ast.Name):
        yield node, "slot" if node.id in dict(slots.sources) else "held"
    elif (stateful := piecewise.has_twin(node, top)) or _twin(node)[0]:
        below: list[tuple[Any, str]] = []
        for key, operand in ({0: node.args[0]} if stateful else _twin(node)[1]).items():
            below += [(operand, "held")] if key == "cond" else _nodes(operand, slots, False)
        if any(role == "slot" for _, role in below):
            yield node, "stateful" if stateful else "direct"
            yield from below
        else:  # the host adds and negates comparisons by rules of its own
            yield node, "held"
    else:
        yield node, "held"


def _piece(text: str, factor: Factor, variables: Variables, index: pd.Index) -> np.ndarray:
    return as_columns(evaluate(text, factor.label, variables, factor.state))


def _one_number(text: str, factor: Factor, variables: Variables) -> bool:
    """Whether a piece of an expression gives one number for each row."""
    value = evaluate(text, factor.label, variables, factor.state)
    single = isinstance(factor, Numeric) and bool(ALIAS.search(text)) and np.ndim(value) == 1
    return single and np.asarray(value).dtype.kind in "biuf"
