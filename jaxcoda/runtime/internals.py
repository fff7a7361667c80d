"""All that the runtime needs of JAX and that has no public name.

Each is imported where it is used, for a caller that can do without it, so a release that moves one breaks no fit.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

import jax
import numpy as np
from jax._src import config

_logging = threading.Lock()

trace_context = getattr(config, "trace_context", lambda: tuple(jax.config.values.values()))
"""The settings for which `jax.jit` traces again."""


def xla_options() -> bytes:
    """The options that XLA holds. It reads its flags once, so these can differ from those in the environment."""
    from jaxlib.xla_client import CompileOptions

    return CompileOptions().SerializeAsString()


def load_lapack() -> None:
    """Lowering does this. Without it, a loaded program that calls LAPACK crashes the process."""
    from jaxlib.lapack import prepare_lapack_call

    prepare_lapack_call("potrf_ffi", np.float64)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Let XLA log only fatal errors."""
    from jaxlib.utils import absl_set_min_log_level

    usual = int(os.environ.get("TF_CPP_MIN_LOG_LEVEL", 0))
    with _logging:
        absl_set_min_log_level(3)
        try:
            yield
        finally:
            absl_set_min_log_level(usual)


def forget_traces() -> None:
    """Free the traces of JAX's and jaxcoda's own functions, of which JAX keeps one for every shape that it has met.

    Unlike `jax.clear_caches`, this leaves the user's functions traced and compiled.
    """
    from jax._src.interpreters.partial_eval import trace_to_jaxpr

    for function in [key[0]() for key in trace_to_jaxpr.cache_keys()]:
        if str(getattr(function, "__module__", "")).startswith(("jax.", "jaxcoda.")):
            trace_to_jaxpr.evict_weakref(function)
