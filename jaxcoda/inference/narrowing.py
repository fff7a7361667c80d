"""The covariance that serves one quantity for each line, beside absorbed factors of any size."""

import dataclasses

import numpy as np

from jaxcoda.errors import warn
from jaxcoda.estimation.covariance import Covariance, Errors
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.algebra import squared
from jaxcoda.inference.coefficients import joint_root
from jaxcoda.inference.formed import Formed, Stack
from jaxcoda.inference.weak import WeakInstruments
from jaxcoda.models import Model
from jaxcoda.runtime.parameters import count

MOST_FORMED = 200
"""The most coefficients and absorbed effects along each of which every line is differentiated."""


def model_and_covariance(estimate: Estimate, held: bool, errors: bool) -> tuple[Model, Covariance | None]:
    """A model, and a covariance whose `directions` serve any quantity of it, if `errors` are wanted.

    If the absorbed effects are `held`, no quantity reads them. Beside many levels the coefficients' own covariance
    then serves, and a quantity has the harmonic mean of their degrees of freedom, weighted by what each adds to it.
    """
    covariance = estimate.covariance if errors else None
    if covariance is None or not covariance.needs_jacobian(False):
        return estimate.model, covariance
    if held and covariance.draws is None:
        size = count(model := estimate.model.replace(absorbed=None))
        root = np.asarray(np.linalg.qr(joint_root(estimate, lambda vectors: vectors[:, :size]), mode="r"))
        each = covariance.errors(covariance.directions()[:, :size])

        def judge(changes: np.ndarray) -> Errors:
            parts = changes[len(root) :] ** 2 + 1e-300
            return Errors.textbook(np.sqrt(squared(changes[: len(root)])), parts.sum(axis=0) / (1 / each.df @ parts))

        stack = Stack(np.vstack([root, np.diag(each.std_error)]), len(root), judge)
        narrow = Formed.of([stack], np.asarray, covariance.df)
        if not isinstance(covariance, WeakInstruments):
            return model, narrow
        weakness = covariance.weakness._replace(moves=covariance.weakness.moves[:, :size])
        return model, dataclasses.replace(covariance, inner=narrow, weakness=weakness)
    if (formed := covariance.formed() if count(estimate.model) <= MOST_FORMED else None) is None:
        warn(
            "Beside a factor of so many levels, these have intervals only in an anchored() fit with the default or "
            "textbook errors, at lines that it was fitted on."
        )
    return estimate.model, formed
