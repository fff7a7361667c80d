"""Pictures of a fit, with matplotlib and mpltern."""

from jaxcoda.plots.front import Plots

__all__ = ["Plots"]
