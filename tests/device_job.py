"""A user's script: the same calls on one device, on several, or as one of several processes.

Usage: device_job.py OUT.npz [COORDINATOR PROCESS]
"""

import sys

import jax
import numpy as np
from samples import simulated

import jaxcoda as jc


def results():
    large = jc.fit("a + b + c ~ x", simulated(90_000))
    small = simulated()
    weights = np.random.default_rng(0).exponential(size=(11, 50))
    return {
        "large": np.r_[large.params, large.bse],
        "draws": jc.fit("a + b + c ~ x", small).bootstrap(21, seed=5).draws,
        "batch": jc.fit_batch(small[list("abc")], small[["x"]], "logratio", weights).params,
    }


if __name__ == "__main__":
    if len(sys.argv) > 2:
        jax.distributed.initialize(
            sys.argv[2], 2, int(sys.argv[3]), coordinator_bind_address=sys.argv[2], initialization_timeout=120
        )
    np.savez(sys.argv[1], devices=jax.device_count(), **results())
