"""Regression on compositional data, with elasticities by automatic differentiation.

Names are imported on first use, so that the command line can answer `--help` without loading JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcoda.runtime import sources as _sources  # notes the files before any other is imported

__version__ = "0.2.0"

_HOMES = {
    "design.amalgamation": ["amalgamate", "pool_rare"],
    "design.nests": ["Nests"],
    "design.replacement": ["ZeroReplacement"],
    "design.tables": ["alr", "alr_inv", "balances", "closure", "clr", "clr_inv", "ilr", "ilr_inv", "replace_zeros"],
    "errors": ["ConvergenceError", "DataError"],
    "fitting.arrays": ["BatchFit", "fit_batch"],
    "fitting.comparison": ["bias_study", "compare_methods"],
    "fitting.groups": ["GroupFits", "fit_groups"],
    "fitting.path": ["fit_path"],
    "fitting.single": ["fit"],
    "vcov": ["NeweyWest"],
    "losses": ["ZADR", "Dirichlet", "DirichletMultinomial", "FDivergence", "LogRatio"],
    "design.long": ["Long"],
    "penalties": ["ElasticNet", "Lasso", "Ridge"],
    "front.exploration": ["Exploration", "explore"],
    "front.fit": ["Fit", "load"],
    "front.path": ["PenaltyPath"],
    "front.table": ["table"],
    "reading.public": ["read"],
}
_MODULES = ["datasets", "elasticities", "losses", "models", "optim", "simplex"]
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = [*_HOME_OF, *_MODULES]

if TYPE_CHECKING:
    from jaxcoda import datasets, elasticities, losses, models, optim, simplex
    from jaxcoda.design.amalgamation import amalgamate, pool_rare
    from jaxcoda.design.long import Long
    from jaxcoda.design.nests import Nests
    from jaxcoda.design.replacement import ZeroReplacement
    from jaxcoda.design.tables import alr, alr_inv, balances, closure, clr, clr_inv, ilr, ilr_inv, replace_zeros
    from jaxcoda.errors import ConvergenceError, DataError
    from jaxcoda.fitting.arrays import BatchFit, fit_batch
    from jaxcoda.fitting.comparison import bias_study, compare_methods
    from jaxcoda.fitting.groups import GroupFits, fit_groups
    from jaxcoda.fitting.path import fit_path
    from jaxcoda.fitting.single import fit
    from jaxcoda.front.exploration import Exploration, explore
    from jaxcoda.front.fit import Fit, load
    from jaxcoda.front.path import PenaltyPath
    from jaxcoda.front.table import table
    from jaxcoda.losses import ZADR, Dirichlet, DirichletMultinomial, FDivergence, LogRatio
    from jaxcoda.penalties import ElasticNet, Lasso, Ridge
    from jaxcoda.reading.public import read
    from jaxcoda.vcov import NeweyWest


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxcoda.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'jaxcoda' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jaxcoda.{_HOME_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
