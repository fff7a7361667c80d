"""What a report shows of a fit: its largest parts, and the terms that were not left out."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from jaxcoda.effects.variables import sources
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.presentation.selection import columns_of, crowded_terms, find_parts, largest_parts, look_up, named_terms


@dataclass(frozen=True, eq=False)
class Scope:
    """An estimate, the response's `parts` that are shown, in its order, and the formula terms `omitted`."""

    estimate: Estimate
    parts: list[str]
    omitted: tuple[str, ...]

    @classmethod
    def of(cls, estimate: Estimate, omit: Any = (), parts: Any = None) -> "Scope":
        """`omit` names formula terms, or variables for all the terms that they enter."""
        design, known = estimate.spec.design, estimate.spec.response.parts
        omitted = look_up(named_terms(design, sources(estimate)), omit, "`omit`")
        parts = known if estimate.lines else parts  # they are only slots
        shown = set(largest_parts(estimate) if parts is None else find_parts(parts, known))
        return cls(estimate, [p for p in known if p in shown], tuple(dict.fromkeys(omitted + crowded_terms(design))))

    @property
    def hidden(self) -> set[str]:
        """The parts that are not shown."""
        return set(self.estimate.spec.response.parts) - set(self.parts)

    def lines(self, table: pd.DataFrame) -> pd.DataFrame:
        """The lines of a table of coefficients or tests that are shown."""
        terms = [*self.omitted, *columns_of(self.estimate.spec.design, self.omitted)]
        return table[~table.isin({"term": terms, "part": list(self.hidden)}).any(axis=1)]
