"""Row losses between observed shares `y` and fitted log shares: pure jitted functions, and the `Loss` of each method.

Parts lie on the last axis. A part whose log share is -inf and whose `y` is 0 was not on offer, and adds nothing.
"""

from jaxcoda.errors import unknown
from jaxcoda.losses.base import Loss
from jaxcoda.losses.divergences import JS, KL, TV, Chi2, FDivergence, Hellinger
from jaxcoda.losses.functions import aitchison, chi2, dirichlet, dirichlet_multinomial, hellinger, js, kl, tv, zadr
from jaxcoda.losses.least_squares import LogRatio
from jaxcoda.losses.likelihoods import ZADR, Dirichlet, DirichletMultinomial, Multinomial

METHODS: dict[str, Loss] = {
    loss.name: loss
    for loss in (
        *(KL(), JS(), Hellinger(), Chi2(), TV(), LogRatio()),
        *(Dirichlet(), ZADR(), DirichletMultinomial(), Multinomial()),
    )
}
"""The only place that knows a loss by its name."""


def find_loss(method: str | Loss | None) -> Loss:
    """The loss of that name; a loss itself; or KL for `None`."""
    if isinstance(method, Loss):
        return method
    name = "kl" if method is None else str(method).strip().lower()
    if name not in METHODS:
        raise unknown("method", method, METHODS)
    return METHODS[name]


__all__ = [
    "FDivergence",
    "Loss",
    "aitchison",
    "chi2",
    "dirichlet",
    "dirichlet_multinomial",
    "hellinger",
    "js",
    "kl",
    "tv",
    "zadr",
]
