"""A model's parameters as arrays that are named for their predictor, with a coefficient for every part."""

from collections.abc import Mapping

import numpy as np

from jaxcoda.design.specification import Specification
from jaxcoda.estimation.absence import Absences, level_counts
from jaxcoda.estimation.setup import by_part_template
from jaxcoda.models import Model, Pins, template
from jaxcoda.runtime.parameters import Fixed, flatten, unflatten
from jaxcoda.runtime.rows import Rows

Arrays = dict[str, np.ndarray]


def empty_model(spec: Specification) -> Model:
    """The model at zero, for the raw columns."""
    design, family = spec.design, spec.family
    x, *between = (np.zeros((len(span), 0)) for span in design.spans)
    precision = None if spec.precision is None else np.zeros((len(spec.precision.columns), 0))
    y = np.zeros((len(spec.response.parts), 0))
    rows = Rows(x, y, np.zeros(0), between=between[0] if between else None, dispersion=precision)
    sizes = tuple(len(factor.levels) for factor in design.absorbed)
    return template(family.loss, family.link, rows, by_part_template(spec), sizes)


def write_vectors(folder: str, like: Model, vectors: np.ndarray) -> Arrays:
    """Parameter vectors, which may have leading axes."""
    saved = (own.saved(_name(folder, role)) for role, _, own in unflatten(like, vectors).predictors())
    return {name: array for arrays in saved for name, array in arrays.items()}


def read_vectors(folder: str, like: Model, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """The inverse of `write_vectors`."""
    leading, zeros = arrays[_name(folder, "dense")].shape[:-2], write_vectors(folder, like, flatten(like))
    found = {name: checked(arrays, name, leading + array.shape) for name, array in zeros.items()}
    return flatten([own.loaded(_name(folder, role), found) for role, _, own in like.predictors()], len(leading))


def _name(folder: str, role: str) -> str:
    return f"{folder}/{'row_level' if role == 'dense' else role}"


def write_model(model: Model) -> Arrays:
    arrays = write_vectors("coefficients", model, flatten(model))
    if (pins := model.pins) is not None:
        columns, *factors = pins.indicators.value
        arrays |= {"pins/parts": pins.parts, "pins/row_level": columns}
        for i, (indicators, parts) in enumerate(zip(factors, pins.absorbed, strict=True)):
            arrays |= {f"pins/absorbed_{i}": indicators, f"pins/absorbed_{i}_parts": parts}
    return arrays


def read_model(spec: Specification, arrays: Mapping[str, np.ndarray]) -> Model:
    lines = len(spec.design.all_columns) + sum(len(factor.levels) for factor in spec.design.absorbed)
    if (lines - sum(map(len, spec.design.spans[1:]))) * len(spec.response.parts) > sum(a.size for a in arrays.values()):
        raise ValueError("it declares more coefficients than it holds")
    like = empty_model(spec)
    model = unflatten(like, read_vectors("coefficients", like, arrays))
    if "pins/parts" not in arrays:
        return model
    names = [f"pins/absorbed_{i}" for i in range(len(spec.design.absorbed))]
    count, parts, sizes = (
        len(arrays["pins/parts"]),
        len(spec.response.parts),
        [len(f.levels) for f in spec.design.absorbed],
    )
    widths = zip(("pins/row_level", *names), (len(spec.design.spans[0]), *sizes), strict=True)
    indicators = tuple(checked(arrays, name, (count, width)) for name, width in widths)
    own = tuple(checked(arrays, f"{name}_parts", (size, parts)) for name, size in zip(names, sizes, strict=True))
    return model.replace(pins=Pins(Fixed(indicators), checked(arrays, "pins/parts", (count, parts)), own))


def read_absences(model: Model, arrays: Mapping[str, np.ndarray]) -> Absences | None:
    if "absences/offsets" not in arrays:
        return None
    columns, parts = model.dense.full.shape
    levels = sum(level_counts(model))
    shapes = {"offsets": (levels, parts), "lumps": (parts,), "compared": (columns, parts)}
    return Absences(**{name: checked(arrays, f"absences/{name}", shape) for name, shape in shapes.items()})


def checked(arrays: Mapping[str, np.ndarray], name: str, shape: tuple[int, ...]) -> np.ndarray:
    """The array of that name, if it holds numbers in that shape."""
    if (array := arrays[name]).shape != shape or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} is {array.dtype} of shape {array.shape}, not numbers of shape {shape}")
    return array
