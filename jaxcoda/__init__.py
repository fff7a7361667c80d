"""Regression on compositional data, with elasticities by automatic differentiation.

Names are imported on first use, so that the command line can answer `--help` without loading JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxcoda.runtime import sources as _sources  # notes the files before any other is imported

__version__ = "0.3.0"

_HOMES = {
    "transforms.amalgamation": ["amalgamate", "pool_rare"],
    "design.nests": ["Nests"],
    "transforms.limits": ["BelowLimit"],
    "transforms.replacement": ["ZeroReplacement"],
    "transforms.coordinates": [
        "alr",
        "alr_inv",
        "balances",
        "closure",
        "clr",
        "clr_inv",
        "ilr",
        "ilr_inv",
        "impute",
        "replace_zeros",
    ],
    "errors": ["ConvergenceError", "DataError"],
    "api.batch": ["BatchFit", "fit_batch"],
    "api.comparison": ["bias_study", "compare_methods"],
    "api.groups": ["GroupFits", "fit_groups"],
    "api.cross_validation": ["fit_path"],
    "api.regression": ["fit"],
    "estimation.vcov": ["NeweyWest"],
    "losses": ["ZADR", "Dirichlet", "DirichletMultinomial", "FDivergence", "LogRatio"],
    "design.long": ["Long"],
    "penalties": ["ElasticNet", "Lasso", "Ridge"],
    "api.exploration": ["Exploration", "explore"],
    "api.fit": ["Fit", "load"],
    "api.path": ["PenaltyPath"],
    "api.table": ["table"],
    "reading.public": ["read"],
    "api.plots": ["Plots"],
    "inference.hypotheses": ["Test"],
    "presentation.formats": ["ModelTable"],
    "presentation.plots.exploration": ["ExplorationPlots"],
    "presentation.summary": ["Summary"],
}
_MODULES = ["datasets", "elasticities", "losses", "models", "optim", "simplex"]
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = [*_HOME_OF, *_MODULES]

if TYPE_CHECKING:
    from jaxcoda import datasets, elasticities, losses, models, optim, simplex
    from jaxcoda.api.batch import BatchFit, fit_batch
    from jaxcoda.api.comparison import bias_study, compare_methods
    from jaxcoda.api.cross_validation import fit_path
    from jaxcoda.api.exploration import Exploration, explore
    from jaxcoda.api.fit import Fit, load
    from jaxcoda.api.groups import GroupFits, fit_groups
    from jaxcoda.api.path import PenaltyPath
    from jaxcoda.api.plots import Plots
    from jaxcoda.api.regression import fit
    from jaxcoda.api.table import table
    from jaxcoda.design.long import Long
    from jaxcoda.design.nests import Nests
    from jaxcoda.errors import ConvergenceError, DataError
    from jaxcoda.estimation.vcov import NeweyWest
    from jaxcoda.inference.hypotheses import Test
    from jaxcoda.losses import ZADR, Dirichlet, DirichletMultinomial, FDivergence, LogRatio
    from jaxcoda.penalties import ElasticNet, Lasso, Ridge
    from jaxcoda.presentation.formats import ModelTable
    from jaxcoda.presentation.plots.exploration import ExplorationPlots
    from jaxcoda.presentation.summary import Summary
    from jaxcoda.reading.public import read
    from jaxcoda.transforms.amalgamation import amalgamate, pool_rare
    from jaxcoda.transforms.coordinates import (
        alr,
        alr_inv,
        balances,
        closure,
        clr,
        clr_inv,
        ilr,
        ilr_inv,
        impute,
        replace_zeros,
    )
    from jaxcoda.transforms.limits import BelowLimit
    from jaxcoda.transforms.replacement import ZeroReplacement


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxcoda.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'jaxcoda' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"jaxcoda.{_HOME_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
