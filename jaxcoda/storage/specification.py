"""A `Specification` as JSON and named arrays, and back. Reading it runs no code from the file."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import contrasts
from formulaic.utils.sentinels import UNSET

from jaxcoda.design.absorbed import AbsorbedFactor
from jaxcoda.design.blocks import Block, ByPartTerms
from jaxcoda.design.by_part import ByPartFactor, Cells
from jaxcoda.design.columns import Columns
from jaxcoda.design.expressions import stateful_calls, vet
from jaxcoda.design.factors import MAX_LEVELS, Categorical, Composition, Factor, Numeric, new_state
from jaxcoda.design.family import Family, choose_family
from jaxcoda.design.formula import (
    ALIAS,
    Format1,
    Names,
    Source,
    Stored,
    Term,
    split_absorbed,
    split_formula,
    split_instruments,
)
from jaxcoda.design.long import Long
from jaxcoda.design.matrix import Design
from jaxcoda.design.nests import Nests
from jaxcoda.design.piecewise import check_learned
from jaxcoda.design.response import Response
from jaxcoda.design.specification import Specification
from jaxcoda.errors import DataError
from jaxcoda.losses import METHODS, OUTCOMES
from jaxcoda.storage.plain import Plain
from jaxcoda.transforms.censored import Normal
from jaxcoda.transforms.limits import BelowLimit
from jaxcoda.transforms.replacement import Replaced, ZeroReplacement

Form = dict[str, Any]

_MAX_CELLS = 1_000_000
"""The most cells of one interaction, empty ones included."""
_OPTIONS = ("precision", "total")
_FLAGS = ("numeric", "logical", "whole", "movable", "binary")
"""The sets of `Columns`. Each variable lists those that it is in."""
_CONTRASTS: dict[str, tuple[type, tuple[str, ...]]] = {
    "treatment": (contrasts.TreatmentContrasts, ("base",)),
    "sas": (contrasts.SASContrasts, ("base",)),
    "sum": (contrasts.SumContrasts, ()),
    "helmert": (contrasts.HelmertContrasts, ("reverse", "scale")),
    "diff": (contrasts.DiffContrasts, ("backward",)),
    "poly": (contrasts.PolyContrasts, ("scores",)),
    "custom": (contrasts.CustomContrasts, ("contrasts", "names")),
}


def write_specification(spec: Specification, *, data: bool = True) -> tuple[Form, dict[str, np.ndarray]]:
    """JSON-able data and the arrays that it names: `design/0`, `design/1` and so on.

    Without `data`, a zero rule by cell loses its rows, so it then has no value for the zeros of new rows.
    """
    _vet_formulas(spec)
    plain, response, long = Plain(), spec.response, spec.long
    layout = long and {"row": long.keys, "part": long.part, "absent": long.absent, "outside": bool(long.outside)}
    form = {
        "formula": spec.formula,
        "format_1": isinstance(spec.formula, Format1),
        "method": _write_family(spec.family),
        "parts": dict(spec.parts),
        "response": {
            "name": response.name,
            "parts": list(response.parts),
            "compositional": response.compositional,
            "one_hot": response.one_hot,
            "columns": list(response.columns),
            "censored": response.censored,
            "strata": list(response.strata),
        },
        "weights": spec.weights,
        "cluster": list(spec.cluster),
        "strata": spec.strata,
        "frequencies": spec.frequencies,
        "line_cluster": list(spec.line_cluster),
        "restricted": spec.restricted,
        "taken": list(spec.taken),
        "long": layout,
        "table": list(spec.design.names.columns),
        "by_part": {name: list(columns) for name, columns in spec.by_part.items()},
        "zeros": {name: _write_zeros(replaced, plain, data) for name, replaced in spec.replaced.items()},
        "design": _write_design(spec.design, plain),
        "precision": spec.precision and _write_design(spec.precision, plain),
        "total": spec.total and _write_design(spec.total, plain),
    }
    return form, plain.arrays


def read_specification(form: Form, arrays: Mapping[str, np.ndarray]) -> Specification:
    """The inverse of `write_specification`. Every expression is vetted."""
    plain = Plain(dict(arrays))
    left, layout, format_1 = form["response"], form["long"], form.get("format_1", True)
    parts = tuple(left["parts"])
    long = layout and Long(layout["row"], layout["part"], layout["absent"], layout["outside"])
    by_part = {name: Source("by_part", name, tuple(columns), parts) for name, columns in form["by_part"].items()}
    replaced = {name: _read_zeros(entry, plain) for name, entry in form["zeros"].items()}

    def design(entry: Form) -> Design:
        names = Names(form["table"], form["parts"], {}, by_part, long.part if long else None, format_1)
        return _read_design(entry, Design(names, replaced), plain)

    response = Response(left["name"], parts, left["compositional"], left["one_hot"], tuple(left["columns"]))
    response = dataclasses.replace(response, censored=left.get("censored", False), strata=tuple(left.get("strata", ())))
    spec = Specification(
        formula=(Format1 if format_1 else Stored)(form["formula"]),
        parts=form["parts"],
        family=_read_family(form["method"], response),
        response=response,
        design=design(form["design"]),
        precision=form["precision"] and design(form["precision"]),
        weights=form["weights"],
        cluster=tuple(form["cluster"]),
        restricted=form["restricted"],
        replaced=replaced,
        taken=tuple(form["taken"]),
        long=long,
        strata=form.get("strata"),
        frequencies=form.get("frequencies"),
        line_cluster=tuple(form.get("line_cluster", ())),
        total=design(form["total"]) if form.get("total") else None,
    )
    _vet_formulas(spec)
    return spec


def _write_family(family: Family) -> Form | None:
    if (method := family.method) is None:
        return None
    if type(method) is not type((METHODS | OUTCOMES).get(method.name)):
        raise DataError(
            f"A saved fit cannot hold the method {type(method).__name__}, which is your own code: opening a file runs "
            "none. Save its tables instead, or pickle the fit for use with this release."
        )
    options = {key: getattr(method, key) for key in _OPTIONS if hasattr(method, key)}
    nests = None
    if (given := family.nests) is not None:
        groups = [[label, list(parts)] for label, parts in given.groups.items()]
        nests = {"groups": groups, "between": given.between, "sequential": given.sequential}
    return {"name": method.name, **options, "nests": nests, "at_limit": family.loss == method.limit}


def _read_family(form: Form | None, response: Response) -> Family:
    if form is None:
        return choose_family(None, response, None, None)
    method = dataclasses.replace(
        (METHODS | OUTCOMES)[form["name"]], **{key: form[key] for key in _OPTIONS if key in form}
    )
    nests = (given := form["nests"]) and Nests(dict(given["groups"]), given["between"], given["sequential"])
    family = choose_family(method, response, None, nests)
    return dataclasses.replace(family, loss=method.limit) if form["at_limit"] else family  # type: ignore[arg-type]


def _vet_formulas(spec: Specification) -> None:
    """Vet the formulas as the user wrote them, which a refit parses and evaluates afresh."""
    if formulas := split_instruments(spec.formula):
        for formula in (formulas.structural, formulas.first):
            _vet_formulas(dataclasses.replace(spec, formula=formula))
        return
    known, family, (left, right) = spec.design.names, spec.family, split_formula(spec.formula)
    further = dataclasses.replace(family, loss=family.method or family.loss).formulas  # a limit has no precision
    # Each side has the names that it has in a fit, or a variable of one could pass a function off in the other.
    outcome = Names(known.columns, known.parts, format_1=known.format_1)
    covariates = Names(known.columns, known.parts, by_part=known.by_part, part_column=known.part_column)
    sides = [(outcome, left), *((covariates, text) for text in (split_absorbed(right)[0], *further.values()))]
    for names, text in sides:
        vet(names, names.terms(text, left=names is outcome, taken=known.columns))


def _write_zeros(replaced: Replaced, plain: Plain, data: bool) -> Form:
    rule = replaced.rule
    form: Form = {"count": replaced.count, "totals": [float(total) for total in replaced.totals]}
    if isinstance(rule, BelowLimit):
        own = {"draws": int(rule.draws), "seed": int(rule.seed), "censored": replaced.censored}
        form["below_limit"] = own | {"model": [plain.write(array) for array in rule.model or ()]}
        size, key = rule.limits, "value"
    else:
        form["method"], size, key = rule.method, rule.size, "delta" if rule.value is None else "value"
    if isinstance(size, pd.DataFrame):
        cells = size if data else size.iloc[:0]
        values = np.asarray(cells.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan))
        by_cell = {"rows": cells.index.tolist(), "parts": cells.columns.tolist(), "values": values}
        return form | {"by_cell": {key: plain.write(value) for key, value in by_cell.items()}}
    if isinstance(size, pd.Series):
        by_part = pd.to_numeric(size, errors="coerce").astype(float)
        return form | {"by_part": {part: plain.write(value) for part, value in by_part.items()}}
    return form | {key: size and float(size)}


def _read_zeros(form: Form, plain: Plain) -> Replaced:
    value = form.get("value")
    if "by_cell" in form:
        cells = {key: plain.read(entry) for key, entry in form["by_cell"].items()}
        value = pd.DataFrame(cells["values"], pd.Index(cells["rows"]), cells["parts"])
    elif "by_part" in form:
        value = {part: plain.read(entry) for part, entry in form["by_part"].items()}
    low, high = form["totals"]
    if own := form.get("below_limit"):
        model = Normal(*map(plain.read, own["model"]))
        limits = BelowLimit(value, draws=own["draws"], seed=own["seed"], model=model)
        return Replaced(limits, form["count"], (low, high), own["censored"])
    rule = ZeroReplacement(value=value, delta=form.get("delta"), method=form["method"])
    return Replaced(rule, form["count"], (low, high))


def _write_design(design: Design, plain: Plain) -> Form:
    reading, by_part = design.reading, design.by_part
    variables = {
        alias: {
            "kind": source.kind,
            "name": source.name,
            "columns": list(source.columns),
            "read": [flag for flag in _FLAGS if alias in getattr(reading, flag)],
            "type": plain.write_type(reading.inner[alias]) if alias in reading.inner else None,
        }
        for alias, source in design.names.sources.items()
    }
    form: Form = {
        "variables": [{"alias": alias, **entry} for alias, entry in variables.items()],
        "factors": [_write_factor(factor, design, plain) for factor in design.factors.values()],
        "blocks": [_write_block(block) for block in design.blocks],
        "empty": [_write_block(block) for block in design.empty],
        "columns": list(design.columns),
        "offsets": list(design.offsets),
        "sides": [[span.start, span.stop] for span in design.spans],
        "by_part": None,
        "absorbed": [
            {"label": factor.label, "variables": list(factor.aliases), "levels": plain.write(list(factor.levels))}
            for factor in design.absorbed
        ],
    }
    if design.null_effects is not None:
        form["null_effects"] = plain.write(design.null_effects)
    if by_part is not None:
        blocks = [_write_block(block) for block in by_part.blocks]
        form["by_part"] = {"blocks": blocks, "columns": list(by_part.columns), "each": list(by_part.each)}
    return form


def _read_design(form: Form, design: Design, plain: Plain) -> Design:
    for entry in form["variables"]:
        alias, kind = entry["alias"], entry["kind"]
        if not ALIAS.fullmatch(alias) or (kind in ("column", "absorbed") and entry["columns"] != [entry["name"]]):
            raise ValueError(f"no variable is {alias!r} of kind {kind!r}")
        parts = design.parts if kind == "by_part" else ()
        design.names.sources[alias] = Source(kind, entry["name"], tuple(entry["columns"]), parts)
        for flag in set(_FLAGS) & set(entry["read"]):
            getattr(design.reading, flag).add(alias)
        if entry["type"] is not None:
            design.reading.inner[alias] = plain.read_type(entry["type"])
    for entry in form["factors"]:
        design.factors[entry["expression"]] = _read_factor(entry, design.names, design.reading, plain)
    design.blocks += [_read_block(entry, design) for entry in form["blocks"]]
    design.empty += [_read_block(entry, design) for entry in form.get("empty", ())]
    design.columns += form["columns"]
    design.offsets += [design.factors[name].expression for name in form.get("offsets", ())]
    design.spans += [range(start, stop) for start, stop in form["sides"]]
    if (by_part := form["by_part"]) is not None:
        blocks = tuple(_read_block(entry, design) for entry in by_part["blocks"])
        design.by_part = ByPartTerms(blocks, tuple(by_part["columns"]), tuple(by_part["each"]))
    for entry in form["absorbed"]:
        design.absorbed.append(
            AbsorbedFactor(entry["label"], tuple(entry["variables"]), tuple(plain.read(entry["levels"])))
        )
    if "null_effects" in form:
        design.null_effects = np.reshape(plain.read(form["null_effects"]), sum(len(f.levels) for f in design.absorbed))
    _check_design(design)
    return design


def _check_design(design: Design) -> None:
    """Refuse a design whose pieces do not fit together, before any size that it declares is allocated."""
    sources, by_part = design.names.sources, design.by_part
    used = [alias for text in design.factors for alias in ALIAS.findall(text)]
    fits = {*used, *(alias for factor in design.absorbed for alias in factor.aliases)} <= sources.keys()
    fits &= all(len(source.columns) == len(source.parts) for source in sources.values() if source.kind == "by_part")
    fits &= all(factor.aliases and len(set(factor.levels)) == len(factor.levels) for factor in design.absorbed)
    fits &= _tiles(design.spans, len(design.columns)) and (not by_part or len(by_part.each) == len(by_part.columns))
    for blocks, columns in [(design.blocks, design.columns), *([(by_part.blocks, by_part.columns)] if by_part else [])]:
        fits &= _tiles([block.columns for block in blocks], len(columns))
    for block in (*design.blocks, *design.empty, *(by_part.blocks if by_part else ())):
        width = math.prod(len(design.factors[name].names(reduced)) for name, reduced in block.factors)
        kept = block.kept or range(width)
        fits &= width <= _MAX_CELLS and len(kept) == len(block.columns) and all(0 <= i < width for i in kept)
    if not fits:
        raise ValueError("its design does not match its variables and columns")


def _tiles(spans: Sequence[range], size: int) -> bool:
    stops = [0, *(span.stop for span in spans)]
    return stops == [*(span.start for span in spans), size] == sorted(stops)


def _write_block(block: Block) -> Form:
    factors = [{"expression": name, "reduced": bool(reduced)} for name, reduced in block.factors]
    columns = [block.columns.start, block.columns.stop]
    return {
        "term": block.term,
        "factors": factors,
        "scale": block.scale,
        "columns": columns,
        "kept": list(block.kept or ()),
    }


def _read_block(form: Form, design: Design) -> Block:
    factors = tuple((design.factors[entry["expression"]].expression, entry["reduced"]) for entry in form["factors"])
    return Block(form["term"], factors, form["scale"], range(*form["columns"]), tuple(form.get("kept", ())) or None)


def _write_factor(factor: Factor, design: Design, plain: Plain) -> Form:
    vet(design.names, [Term((factor.expression,))])
    factor = factor.inner if isinstance(factor, ByPartFactor) else factor
    # States are listed in the order of their calls, whose text could change with Python.
    transforms = [
        {
            "state": plain.write(factor.state[call]),
            "range": plain.write(list(factor.ranges[call])) if call in factor.ranges else None,
        }
        for call, _ in stateful_calls(factor.expression)
    ]
    form: Form = {"expression": factor.expression, "label": factor.label, "transforms": transforms}
    if isinstance(factor, Numeric):
        fields = None if factor.fields is None else plain.write(list(factor.fields))
        return form | {"kind": "numeric", "fields": fields, "spans": factor.spans, "two_valued": factor.two_valued}
    if isinstance(factor, Categorical):
        levels, coding = plain.write(list(factor.levels)), _write_contrasts(factor.contrasts, plain)
        return form | {"kind": "categorical", "levels": levels, "spans": factor.spans, "contrasts": coding}
    return form | {"kind": "composition"}


def _read_factor(form: Form, names: Names, reading: Columns, plain: Plain) -> Factor:
    expression, label, sources = form["expression"], form["label"], names.used(form["expression"])
    vet(names, [Term((expression,))])
    if form["kind"] == "composition":
        return Composition(expression, label, parts=sources[expression].columns)
    if form["kind"] == "numeric":
        fields = None if form["fields"] is None else tuple(plain.read(form["fields"]))
        factor: Factor = Numeric(expression, label, new_state(names), fields, form["spans"], form["two_valued"])
    else:
        kind = _CONTRASTS[form["contrasts"]["kind"]]
        options = {key: plain.read(form["contrasts"][key]) for key in kind[1] if key in form["contrasts"]}
        if not 2 <= len(levels := tuple(plain.read(form["levels"]))) == len(set(levels)) <= MAX_LEVELS:
            raise ValueError(f"{label} has {len(levels):,} levels")
        factor = Categorical(expression, label, new_state(names), levels, kind[0](**options), form["spans"])
    for (call, _), transform in zip(stateful_calls(expression), form["transforms"], strict=True):
        factor.state[call] = plain.read(transform["state"])
        check_learned(call, factor.state[call])
        if "knots" not in factor.state[call]:
            low, high = map(float, plain.read(transform["range"]))
            factor.ranges[call] = (low, high)
    if any(source.kind == "by_part" for source in sources.values()):
        return ByPartFactor(expression, label, inner=factor, cells=Cells(sources, reading))
    return factor


def _write_contrasts(coding: Any, plain: Plain) -> Form:
    kind, keys = next((kind, keys) for kind, (maker, keys) in _CONTRASTS.items() if type(coding) is maker)
    options = {key: getattr(coding, "contrast_names" if key == "names" else key) for key in keys}
    return {"kind": kind} | {key: plain.write(value) for key, value in options.items() if value is not UNSET}
