"""The interpretation methods of a `Fit`. Each hands over to the module that owns the job."""

from typing import Any

import pandas as pd

from jaxcoda.effects import derivatives


class Interpretation:
    """The part of `Fit` that says what it means."""

    def elasticities(self: Any, variable: str, kind: str | None = None, at: Any = None) -> pd.DataFrame:
        """Average elasticities of the response to a column or a composition, with errors."""
        return derivatives.elasticities(self, variable, kind, at)
