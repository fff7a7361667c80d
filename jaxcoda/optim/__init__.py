"""Optax transformations, and the one solver loop that drives them."""

from jaxcoda.optim.loop import Solution, Status
from jaxcoda.optim.minimize import minimize
from jaxcoda.optim.newton import newton
from jaxcoda.optim.proximal import proximal

__all__ = ["Solution", "Status", "minimize", "newton", "proximal"]
