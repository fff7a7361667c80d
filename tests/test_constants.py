"""No program holds an array of the rows' size, or computes one from no argument: XLA would interpret that, slowly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from samples import simulated

import jaxcoda as jc
from jaxcoda.runtime import programs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

N = 500
DATA = simulated(N).assign(unit=np.arange(N) // 5, year=np.arange(N) % 5, pa=np.cos(np.arange(N)), pb=0.0, pc=1.0)
COUNTS = DATA.assign(**{part: np.ceil(20 * DATA[part]) for part in "abc"})
BY_PART, NESTS = {"by_part": {"p": ["pa", "pb", "pc"]}}, {"nests": {"ab": ["a", "b"], "c": ["c"]}}

GATHERING = ("reduce_", "arg", "cum", "dot_general", "sort", "scatter", "gather")
"""XLA keeps a broadcast scalar a scalar through elementwise work, but not through these."""


def invariant(step, inner, fixed):
    """Which of the first arguments of an inner jaxpr are constants, given which of the step's are."""
    if step.primitive.name == "while":
        skipped, count = step.params["cond_nconsts"], step.params["body_nconsts"]
        return fixed[skipped:][:count] if inner is step.params["body_jaxpr"].jaxpr else []
    if step.primitive.name == "scan":
        return fixed[: step.params["num_consts"]]
    return fixed[step.primitive.name == "cond" :] if not step.primitive.name.startswith("scatter") else []


def baked(jaxpr, given=()):
    """The large literals of a jaxpr, and its work on large arrays that follow from the constants `given`."""
    known = {*jaxpr.constvars, *given}
    yield from (f"a literal {var.aval}" for var in jaxpr.constvars if var.aval.size >= N)
    for step in jaxpr.eqns:
        fixed = [isinstance(var, core.Literal) or var in known for var in step.invars]
        name, inner = step.primitive.name, list(core.jaxprs_in_params(step.params))
        for own in inner:
            passed = zip(own.invars, invariant(step, own, fixed), strict=False)
            yield from baked(own, [var for var, constant in passed if constant])
        if all(fixed):
            known.update(step.outvars)
            if name.startswith(GATHERING) and any(var.aval.size >= N for var in step.invars):
                frames = step.source_info.traceback.frames
                yield f"{name} at {[f'{f.file_name}:{f.line_num}' for f in frames if 'jaxcoda' in f.file_name][:3]}"


def test_the_search_finds_both_kinds():
    def wasteful(x):
        return x + jax.nn.softmax(jnp.zeros_like(x)) + np.arange(N)

    found = " ".join(baked(jax.make_jaxpr(wasteful)(np.ones(N)).jaxpr))
    assert "literal" in found and "reduce_max" in found


def analyze(right, data=DATA, left="a + b + c", **options):
    fit = jc.fit(f"{left} ~ {right}", data, **options)
    return fit.tidy(), fit.elasticities("x", "eydx" if "+" in left else "dydx"), fit.predict_interval()


TOURS = {
    "panel": lambda: analyze("x | unit + year", cluster="unit"),
    "chain": lambda: jc.fit("a + b + c ~ x | unit + firm", DATA.assign(firm=DATA.unit + DATA.year // 3)),
    "logratio": lambda: analyze("x + p | unit", method="logratio", **BY_PART),
    "scalar": lambda: jc.fit("a ~ x | unit + year", DATA).bootstrap(2).draws,
    "total": lambda: analyze("x", COUNTS, method=jc.LogRatio(total=True)),
    "counts": lambda: analyze("x", COUNTS, method="dirichlet_multinomial"),
    "zadr": lambda: jc.fit("a + b + c ~ x | unit", DATA, method="zadr"),
    "js": lambda: jc.fit("a + b + c ~ x | unit", DATA, method="js"),
    "tv": lambda: jc.fit("a + b + c ~ x", DATA, method="tv"),
    "nests": lambda: analyze("x + z", method="logratio", **NESTS),
    "lasso": lambda: jc.fit_path("a + b + c ~ x + z", DATA, method="logratio", folds=2).best,
}


@pytest.mark.parametrize("tour", TOURS)
def test_no_program_bakes_in_an_array_of_the_rows(tour, monkeypatch):
    found, traced, trace = [], [], programs.trace

    def inspect(*call):
        traced.append(trace(*call))
        found.extend(baked(traced[-1][0].jaxpr.jaxpr))
        return traced[-1]

    monkeypatch.setattr(programs, "trace", inspect)
    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    TOURS[tour]()
    assert traced and not found, "\n".join(sorted(set(found)))
