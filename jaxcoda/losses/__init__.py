"""Row losses between observed shares `y` and fitted log shares: pure jitted functions, and the `Loss` of each method.

Parts lie on the last axis. A part whose log share is -inf and whose `y` is 0 was not on offer, and adds nothing.
"""

from jaxcoda.errors import DataError, unknown
from jaxcoda.losses.base import Loss
from jaxcoda.losses.cox import Cox
from jaxcoda.losses.divergences import JS, KL, TV, Chi2, FDivergence, Hellinger
from jaxcoda.losses.functions import aitchison, chi2, dirichlet, dirichlet_multinomial, hellinger, js, kl, tv, zadr
from jaxcoda.losses.least_squares import LogRatio
from jaxcoda.losses.likelihoods import ZADR, Dirichlet, DirichletMultinomial, Multinomial
from jaxcoda.losses.outcomes import Logistic, Outcome, Poisson

METHODS: dict[str, Loss] = {
    loss.name: loss
    for loss in (
        *(KL(), JS(), Hellinger(), Chi2(), TV(), LogRatio()),
        *(Dirichlet(), ZADR(), DirichletMultinomial(), Multinomial()),
    )
}
"""The only place that knows a loss by its name."""

OUTCOMES: dict[str, Loss] = {loss.name: loss for loss in (Logistic(), Poisson(), Cox())}
"""The same for the losses of one number for each row."""


def find_loss(method: str | Loss | None, outcomes: bool = False) -> Loss:
    """The loss of that name; a loss itself; or KL for `None`. It is one of shares, unless `outcomes` will do too."""
    name, known = "kl" if method is None else str(method).strip().lower(), METHODS | OUTCOMES
    if (loss := method if isinstance(method, Loss) else known.get(name)) is None:
        raise unknown("method", method, known if outcomes else METHODS)
    if isinstance(loss, Outcome) and not outcomes:
        raise DataError(f"Method {loss.name!r} fits one number for each row, and here it needs a method for shares.")
    return loss


__all__ = [
    "FDivergence",
    "Loss",
    "Outcome",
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
