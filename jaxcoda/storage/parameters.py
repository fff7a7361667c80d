"""A model's parameters as arrays that are named for their predictor, with a coefficient for every part."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxcoda.conditioning.setup import by_part_template
from jaxcoda.design.specification import Specification
from jaxcoda.model import Model, Pins
from jaxcoda.models import template
from jaxcoda.parameters import Fixed, flatten, unflatten
from jaxcoda.predictors import Dense
from jaxcoda.rows import Rows

Arrays = dict[str, np.ndarray]
_FIELDS = {"dense": "row_level", "between": "between", "dissimilarity": "dissimilarity", "dispersion": "dispersion"}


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
    model, found = unflatten(like, vectors), {}
    for field, name in _FIELDS.items():
        if (predictor := getattr(model, field)) is not None:
            found[name] = predictor.full if isinstance(predictor, Dense) else predictor.value
    if model.by_part is not None:
        found["by_part"] = model.by_part.full[..., np.argsort(model.by_part.order), :]
    if model.absorbed is not None:
        found |= {f"absorbed_{i}": effects for i, effects in enumerate(model.absorbed.effects)}
    return {f"{folder}/{name}": array for name, array in found.items()}


def read_vectors(folder: str, like: Model, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """The inverse of `write_vectors`."""
    leading, changes = arrays[f"{folder}/row_level"].shape[:-2], dict[str, Any]()

    def read(name: str, zeros: np.ndarray) -> np.ndarray:
        return checked(arrays, f"{folder}/{name}", leading + zeros.shape)

    for field, name in _FIELDS.items():
        if isinstance(predictor := getattr(like, field), Dense):
            changes[field] = predictor.from_full(read(name, predictor.full))
        elif predictor is not None:
            changes[field] = predictor.replace(value=read(name, predictor.value))
    if (own := like.by_part) is not None:
        full, s = read("by_part", own.full)[..., own.order, :], len(own.shared)
        changes["by_part"] = own.replace(shared=full[..., :s, 0], each=full[..., s:, :])
    if like.absorbed is not None:
        effects = tuple(read(f"absorbed_{i}", zeros) for i, zeros in enumerate(like.absorbed.effects))
        changes["absorbed"] = like.absorbed.replace(effects=effects)
    return flatten(like.replace(**changes), len(leading))


def write_model(model: Model) -> Arrays:
    arrays = write_vectors("coefficients", model, flatten(model))
    if (pins := model.pins) is not None:
        columns, *factors = pins.indicators.value
        arrays |= {"pins/parts": pins.parts, "pins/row_level": columns}
        for i, (indicators, parts) in enumerate(zip(factors, pins.absorbed, strict=True)):
            arrays |= {f"pins/absorbed_{i}": indicators, f"pins/absorbed_{i}_parts": parts}
    return arrays


def read_model(spec: Specification, arrays: Mapping[str, np.ndarray]) -> Model:
    like = empty_model(spec)
    model = unflatten(like, read_vectors("coefficients", like, arrays))
    if "pins/parts" not in arrays:
        return model
    names = [f"pins/absorbed_{i}" for i in range(len(spec.design.absorbed))]
    indicators = tuple(arrays[name] for name in ("pins/row_level", *names))
    return model.replace(pins=Pins(Fixed(indicators), arrays["pins/parts"], tuple(arrays[f"{n}_parts"] for n in names)))


def checked(arrays: Mapping[str, np.ndarray], name: str, shape: tuple[int, ...]) -> np.ndarray:
    """The array of that name, if it holds numbers in that shape."""
    if (array := arrays[name]).shape != shape or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} is {array.dtype} of shape {array.shape}, not numbers of shape {shape}")
    return array
