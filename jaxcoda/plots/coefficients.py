"""The coefficients, as intervals or as an image."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from jaxcoda.effects.variables import find_source
from jaxcoda.errors import DataError
from jaxcoda.estimate import Estimate
from jaxcoda.plots import images
from jaxcoda.plots.intervals import forest, legible
from jaxcoda.plots.style import Figure, palette


def coefficients(
    estimate: Estimate,
    table: pd.DataFrame,
    variable: str | None,
    image: bool | None,
    space: Any,
    level: float,
    parts: Sequence[str] = (),
) -> Figure:
    """The lines of a `tidy` table in that `space` and at that `level`. `parts` fix the colors, if not all are drawn."""
    response = estimate.spec.response
    if variable is not None:
        table = _terms_of(estimate, variable, table)
    elif (table["term"] != "Intercept").any():
        table = table[table["term"] != "Intercept"]
    if "equation" in table:
        table = table.assign(part=table["part"].where(table["equation"] == "within", "nest " + table["part"]))
    scale = "nested logit" if "equation" in table else space or ("clr" if response.compositional else "")
    what = f"{scale} coefficient".strip()
    title = f"Coefficients of {response.name}" if len(response.name) <= 60 else "Coefficients"
    if image or (image is None and not legible(table, "term" if response.compositional else "part")):
        if variable is not None or not response.compositional:
            return images.estimates(table, title, what, level)
        groups = table["term"].str.replace(r"\[[^]]*\]", "", regex=True)  # formula terms come in different units
        return images.estimates(table, title, f"{what} / largest of its formula term", level, groups=groups)
    label = what + (f", with {100 * level:g}% interval" if table["conf_low"].notna().any() else "")
    if response.compositional:
        return forest(table, palette(parts or response.parts), title, label, shared=False)
    return forest(table, {}, title, label, panels="part", lines="term")


def _terms_of(estimate: Estimate, variable: str, table: pd.DataFrame) -> pd.DataFrame:
    """The lines of a coefficient table in whose terms a variable occurs."""
    design = estimate.spec.design
    source = find_source(estimate, variable)
    blocks = [b for b in design.blocks if any(source in design.names.used(f).values() for f, _ in b.factors)]
    wanted = {design.columns[i] for block in blocks for i in block.columns}
    own = table["term"].str.startswith(f"{variable}[") & (source.kind == "composition")
    if not (chosen := table["term"].isin(wanted) | own).any():
        raise DataError(f"{variable!r} has no coefficients of its own. Name the composition that it is a part of.")
    return table[chosen]
