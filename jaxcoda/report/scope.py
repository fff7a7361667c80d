"""What a report shows of a fit: its largest parts, and the terms that were not left out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxcoda.design.frames import as_names
from jaxcoda.effects.variables import sources
from jaxcoda.errors import unknown
from jaxcoda.estimate import Estimate

MAX_PARTS = 24
"""The most parts of a response that are all shown."""

TOP_PARTS = 8
"""How many are shown of more: as many as there are distinct colors."""


@dataclass(frozen=True, eq=False)
class Scope:
    """An estimate, the positions of the response's parts that are `selected`, and the formula terms `omitted`."""

    estimate: Estimate
    selected: Int[np.ndarray, " m"] | None
    omitted: tuple[str, ...]

    @classmethod
    def of(cls, estimate: Estimate, omit: Any = ()) -> "Scope":
        """`omit` names formula terms, or variables for all the terms that they enter."""
        named, terms, omitted = sources(estimate), estimate.spec.design.terms, []
        by_text = {"".join(term.split()): term for term in terms}
        for name in as_names(omit, "`omit`"):
            if name in named:
                omitted += terms_of(estimate, name)
            elif (text := "".join(name.split())) in by_text:
                omitted.append(by_text[text])
            else:
                raise unknown("term or variable", name, dict.fromkeys([*terms, *named]))
        means = estimate.sample.weights @ estimate.sample.observed
        largest = np.argsort(-means, kind="stable")[:TOP_PARTS] if len(means) > MAX_PARTS else None
        return cls(estimate, largest, tuple(dict.fromkeys(omitted)))

    @property
    def parts(self) -> list[str]:
        parts = self.estimate.spec.response.parts
        return list(parts) if self.selected is None else [parts[j] for j in self.selected]

    def lines(self, table: pd.DataFrame) -> pd.DataFrame:
        """The lines of a table of coefficients or tests that are shown."""
        spec = self.estimate.spec
        columns = [spec.design.columns[i] for term in self.omitted for i in spec.design.terms[term]]
        hidden = {"term": [*self.omitted, *columns], "part": list(set(spec.response.parts) - set(self.parts))}
        return table[~table.isin(hidden).any(axis=1)]


def terms_of(estimate: Estimate, variable: str) -> list[str]:
    """The formula terms that a variable enters."""
    design, source = estimate.spec.design, sources(estimate)[variable]
    return [b.term for b in design.blocks if any(source in design.names.used(name).values() for name, _ in b.factors)]
