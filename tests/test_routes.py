"""One model has one answer, however it is written, solved or stored.

A `Case` is one choice from each table of features. Every route is held to another, and in the end to the plain one: a
wide table, a column for every level, and a formed Hessian. A new loss or option is a line in a table of features; a new
route or size constant is a line in `ROUTES`.

By default only the `SHAPES` are compiled, and Hypothesis draws what compiles nothing. With JAXCODA_GRID=200 it also
draws 200 cases from all the features.
"""

import contextlib
import functools
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxcoda as jc
from jaxcoda.inference.sampling import Sampling
from jaxcoda.runtime import internals

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

UNITS, YEARS, PARTS = 10, 6, list("abc")
ROWS = np.arange(UNITS * YEARS)

# The features. An outcome is its left side, its options, and its traits, which the routes may ask for.
OUTCOMES = {
    "kl": ("a + b + c", {}, {"zeros"}),
    "scalar": ("log(a)", {}, {"squares", "classical", "scalar"}),
    "logratio": ("a + b + c", {"method": "logratio"}, {"squares", "classical"}),
    "total": ("a + b + c", {"method": jc.LogRatio(total=True)}, {"squares", "classical", "whole"}),
    "limit": ("a + b + c", {"method": "logratio", "zeros": jc.BelowLimit({"b": 0.5})}, {"squares", "whole", "hidden"}),
    "js": ("a + b + c", {"method": "js"}, {"zeros"}),
    "hellinger": ("a + b + c", {"method": "hellinger"}, {"zeros"}),
    "chi2": ("a + b + c", {"method": "chi2"}, {"zeros"}),
    "dirichlet": ("a + b + c", {"method": "dirichlet"}, {"classical"}),
    "precision": ("a + b + c", {"method": jc.Dirichlet(precision="z")}, {"classical"}),
    "zadr": ("a + b + c", {"method": "zadr"}, {"classical"}),
    "counts": ("a + b + c", {"method": "dirichlet_multinomial"}, {"zeros", "classical", "counts"}),
    "multinomial": ("a + b + c", {"method": "multinomial"}, {"zeros", "classical", "counts"}),
    "logistic": ("I(a / (a + b))", {"method": "logistic"}, {"scalar", "outcome"}),
    "poisson": ("a", {"method": "poisson"}, {"scalar", "outcome", "classical", "counts"}),
    "cox": ("Surv(a, w < 2.5)", {"method": "cox"}, {"scalar", "outcome", "classical", "counts", "whole"}),
}
FACTORS = [(), ("unit",), ("unit", "year")]
TERMS = ["x", "x + price", "x + price:part", "[x ~ cost]"]
EMPTY_CELLS = [None, "unavailable", "separated"]
LAYOUTS = {  # each row's unit and year
    "balanced": lambda rng: np.divmod(ROWS, YEARS),
    "unbalanced": lambda rng: (np.sort(np.r_[ROWS[:30] % UNITS, rng.integers(0, 4, 30)]), _years(rng, YEARS)),
    "disconnected": lambda rng: (ROWS // YEARS, _years(rng, 3) + 3 * (ROWS >= 30)),
    "singletons": lambda rng: (np.r_[ROWS[:58] * 8 // 58, 8, 9], _years(rng, YEARS)),
}
ERRORS = [
    *({"cluster": by} for by in (False, "unit", "firm", ["unit", "year"])),
    *({"vcov": "HC1", "cluster": by} for by in (None, "unit", ["unit", "firm"])),
    *({"vcov": vcov} for vcov in ("classical", "HC0", "HC2", "HC3", jc.NeweyWest(2))),
    {"vcov": "CR2", "cluster": "firm"},
    *({"vcov": vcov, "cluster": by, "strata": "half"} for vcov in (None, "HC1") for by in (False, "firm")),
]


def _years(rng, count):
    return (ROWS + (rng.random(len(ROWS)) < 0.3)) % count


class Case(NamedTuple):
    outcome: str
    factors: tuple[str, ...] = ()
    terms: str = "x"
    empty: str | None = None
    layout: str = "balanced"
    errors: dict = ERRORS[0]
    weights: str | None = None
    seed: int = 0

    def has(self, trait):
        return trait in OUTCOMES[self.outcome][2]

    @property
    def default(self):
        return self.errors.get("vcov") is None

    @property
    def by_part(self):
        return "price" in self.terms

    @property
    def instrumented(self):
        return "~" in self.terms

    @property
    def proportional(self):
        """Whether all equations weigh the rows alike."""
        return self.has("squares") and not self.empty and not self.by_part

    @property
    def possible(self):
        vcov = self.errors.get("vcov")
        return not (
            ((self.has("scalar") or self.has("whole")) and (self.empty or self.by_part))
            or (self.empty == "separated" and not (self.has("zeros") and self.factors))
            or (vcov == "classical" and not self.has("classical"))
            or (vcov in ("HC2", "CR2") and self.by_part)
            or (vcov == "HC3" and self.layout == "singletons")
            or (vcov in ("HC2", "CR2", "HC3") and self.has("outcome"))
            or (self.has("whole") and self.factors)
            or (self.instrumented and (self.has("whole") or not self.proportional or "strata" in self.errors))
        )

    def table(self):
        rng, n = np.random.default_rng(self.seed), len(ROWS)
        unit, year = LAYOUTS[self.layout](rng)
        taste, price, (x, z) = 0.5 * rng.normal(size=(UNITS, 3))[unit], rng.normal(size=(n, 3)), rng.normal(size=(2, n))
        x += taste[:, 0]
        noise = 0.2 * rng.standard_t(6, (n, 3)) + 0.1 * rng.normal(size=(UNITS, 3))[unit] * x[:, None]
        y = np.exp(taste + np.outer(x + 1, [0.5, -0.2, -0.3]) - 0.3 * price * self.by_part + noise)
        y = np.ceil(100 * y) if self.has("counts") else y
        y[:, 1] *= y[:, 1] > 0.5 * self.has("hidden")
        y[:, 1] *= {None: 1, "unavailable": ROWS % 7 != 3, "separated": unit != 2}[self.empty]
        columns = {"x": x, "z": z, "unit": unit, "year": year, "row": ROWS, "firm": rng.permutation(ROWS % 12)}
        columns["half"], columns["cost"] = ROWS % 2, x + 0.3 * z
        columns["period"] = np.where((year == 3) & (self.layout == "disconnected"), 0, year)  # one dummy is redundant
        columns |= {"w": rng.uniform(0.5, 3, n)} | {f"price_{part}": price[:, j] for j, part in enumerate(PARTS)}
        return pd.DataFrame(y, columns=PARTS).assign(**columns)

    def formula(self, absorbed=False):
        listed = "".join(f" + C({factor})" for factor in self.factors).replace("year", "period")
        factors = f" | {' + '.join(self.factors)}" if absorbed else listed
        return f"{OUTCOMES[self.outcome][0]} ~ {self.terms}{factors}"

    @property
    def options(self):
        options = OUTCOMES[self.outcome][1] | self.errors | {"weights": self.weights}
        options |= {"available": "nonzero"} if self.empty == "unavailable" else {}
        return options | ({"by_part": {"price": "price_*"}} if self.by_part else {})


def numbers(table):
    """Estimates, any errors, and the widths that the degrees of freedom give the intervals."""
    return table.reindex(columns=["estimate", "std_error"]).assign(width=table.conf_high - table.conf_low).to_numpy()


def coefficients(table):
    return dict(zip(zip(table.term, table.part, strict=True), numbers(table), strict=True))


def answers(fit, at):
    spec, found = fit.estimate.spec, coefficients(fit.tidy())
    offered = {"available": "nonzero"} if spec.restricted and not spec.long else {}
    effects = {"average": fit.elasticities("x", "dydx", at, **offered), "row": fit.predict_interval(at, **offered)}
    for name, table in effects.items():
        found |= {(name, i): row for i, row in enumerate(numbers(table))}
    return found | (coefficients(fit.tidy_precision().assign(part="precision")) if spec.precision else {})


def some(data):
    """Rows of several units, the last of which may be alone."""
    return data.iloc[[0, 14, 31, 59]]


def fitted(case, absorbed=False):
    return answers(jc.fit(case.formula(absorbed), data := case.table(), **case.options), some(data))


def absorbed(case):
    return fitted(case, absorbed=True)


def reordered(case):
    data = case.table()
    return answers(jc.fit(case.formula(True), data[::-1], **case.options), some(data))


def long(case):
    data, options = case.table(), {name: a for name, a in case.options.items() if name not in ("available", "by_part")}
    lines = pd.concat([data.assign(part=part, y=data[part], price=data[f"price_{part}"]) for part in PARTS])
    lines, absent = (lines[lines.y > 0], "unavailable") if case.empty == "unavailable" else (lines, None)
    formula = case.formula().replace("a + b + c", "y")
    fit = jc.fit(formula, lines, long=jc.Long("row", "part", absent), by_part=["price"] * case.by_part, **options)
    if case.instrumented:  # its effects are anchored, and a wide table's are not
        return coefficients(fit.tidy())
    return answers(fit, lines[lines.row.isin(some(data).row)])


def grouped(case):
    data = pd.concat([case._replace(seed=case.seed + g).table().assign(group=g) for g in range(2)], ignore_index=True)
    fits = jc.fit_groups(case.formula(), data, "group", **case.options)
    return answers(fits[0], some(data)) | coefficients(fits.tidy().query("group == 0"))


def loaded(case, rows=True):
    fit = jc.fit(case.formula(bool(case.factors)), data := case.table(), **case.options)
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            fit.save(Path(folder, "fit"), data=rows)
            fit = jc.load(Path(folder, "fit"))
    found = answers(fit, some(data))
    return found if rows or not isinstance(case.errors.get("cluster"), list) else coefficients(fit.tidy())


def pickled(case):
    (fit := jc.fit(case.formula(True), data := case.table(), **case.options)).tidy()
    return answers(pickle.loads(pickle.dumps(fit)), some(data))


def without_shortcut(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampling, "each_part", lambda *_: None)
        return fitted(case, bool(case.factors))


@contextlib.contextmanager
def constants(values, traced=False):
    """Other values of constants, in every module that reads them. `traced` ones get compiled programs of their own."""
    modules = [module for name, module in sys.modules.items() if name.startswith("jaxcoda.")]
    with pytest.MonkeyPatch.context() as patch:
        for path, value in values.items():
            where, _, name = path.rpartition(".")
            readers = [module for module in modules if name in vars(module) and module.__name__.endswith(where)]
            assert readers, f"No module has {path}."
            for module in readers:
                patch.setattr(module, name, value)
        if traced:
            patch.setenv("JAXCODA_NO_CACHE", "1")
            patch.setattr(internals, "trace_context", lambda real=internals.trace_context: (real(), *values.items()))
        yield


class Gap(NamedTuple):
    """The largest relative differences allowed, in errors and in the widths of intervals."""

    error: float = 1e-5
    width: float = 1e-5


def exact(case):
    return Gap()


def by_cell(case):
    """Where equations weigh the rows differently, `by_column` approximates the pooled noise between two of them."""
    return Gap(0.05, 0.05) if case.default and not case.proportional else Gap()


def as_balanced(case):
    """The smaller factor's leverage is off by the product of the two factors': 1/6 x 1/10, or more if unbalanced."""
    return Gap(0.05, 0.4) if case.default or case.errors["vcov"] in ("HC2", "HC3") else Gap()


def summed(case):
    """The variance is exact, and the degrees of freedom come from the largest two thirds of the rows."""
    return Gap(0.01, 0.05) if case.default else Gap()


def interpolated(case):
    """A file without rows knows the errors of coefficients and levels, and interpolates those of effects.

    With two ways of clustering no one matrix holds every quantity's variance, so only the coefficients are compared.
    """
    return Gap(0.05, 0.35) if case.default else Gap(width=0.35) if case.errors["vcov"] == "CR2" else Gap()


class Route(NamedTuple):
    """It `runs` a case that it `suits`, under other `constants`, and comes within `gap` of the route `against`.

    If the constants are `traced`, or it `compiles` much for another reason, the default run gives it one shape only.
    """

    runs: Callable = fitted
    suits: Callable = lambda case: True
    constants: dict = {}  # noqa: RUF012
    against: str = "plain"
    gap: Callable = exact
    traced: bool = False
    compiles: bool = False


def factors(case):
    return bool(case.factors)


def two_factors(case):
    return len(case.factors) == 2


def shares(case):
    return not case.has("scalar")


def exogenous(case):
    return not case.instrumented


MANY = {"MANY_LEVELS": 2, "BY_LEVEL": np.inf}
ROUTES = {
    "plain": Route(),
    "absorbed": Route(absorbed, factors),
    "adjoint": Route(absorbed, factors, MANY, "absorbed", by_cell),
    "folded": Route(fitted, factors, MANY, "plain", by_cell),
    "by level": Route(absorbed, factors, MANY | {"BY_LEVEL": 0}, "adjoint"),
    "folded by level": Route(fitted, factors, MANY | {"BY_LEVEL": 0}, "folded"),
    "reordered": Route(reordered, factors, MANY, "adjoint"),
    "pickled": Route(pickled, factors, MANY, "adjoint"),
    "conjugate gradients": Route(absorbed, factors, MANY | {"hessians.DENSE_LIMIT": -1}, "adjoint"),
    "balanced leverage": Route(absorbed, two_factors, MANY | {"EXACT_UP_TO": 0}, "adjoint", as_balanced),
    "chains": Route(absorbed, two_factors, {"MANY_LAYERS": 0}, "absorbed"),
    "long": Route(long, lambda case: shares(case) and not case.has("hidden")),
    "group": Route(grouped, exogenous, compiles=True),
    "folded group": Route(grouped, lambda case: exogenous(case) and case.factors, MANY, "folded", compiles=True),
    "group apart": Route(
        grouped, lambda case: exogenous(case) and not case.factors, {"alike.MANY_PARTS": 0}, compiles=True
    ),
    "loaded": Route(loaded),
    "loaded adjoint": Route(loaded, factors, MANY, "adjoint"),
    "loaded without rows": Route(functools.partial(loaded, rows=False), gap=interpolated),
    "no shortcut": Route(without_shortcut, lambda case: case.proportional),
    "no shortcut, adjoint": Route(without_shortcut, lambda case: case.proportional and case.factors, MANY, "adjoint"),
    "most units summed": Route(constants={"by_column.MOST_UNITS": 40}, gap=summed),
    "directions": Route(constants={"LARGEST_JACOBIAN": 0}, compiles=True),
    "woodbury": Route(suits=shares, constants={"hessians.MAX_DENSE": 0, "hessians.MANY_PARTS": 0}),
    "not widened": Route(constants={"WIDEN_UP_TO": 0}, compiles=True),
    "float32": Route(suits=lambda case: case.outcome == "kl", constants={"QUICK_FROM": 0}, compiles=True),
    "unformed Hessian": Route(constants={"objective.MANY_PARTS": 0}, traced=True),
    "lazy Hessian": Route(constants={"search.is_tall": lambda rows: True}, traced=True),
}


def run(name, case):
    with constants(ROUTES[name].constants, ROUTES[name].traced):
        return ROUTES[name].runs(case)


def check(case, names):
    results = functools.cache(lambda name: run(name, case))
    for name in names:
        if (route := ROUTES[name]).suits(case):
            got, want = results(name), results(route.against)
            keys = [key for key in got if key in want]
            assert len(keys) == min(len(got), len(want))
            got, want = (np.array([found[key] for key in keys]).T for found in (got, want))
            assert_allclose(got[0], want[0], rtol=1e-6, atol=1e-6, err_msg=f"{name}: estimates")
            for i, (what, gap) in enumerate(route.gap(case)._asdict().items(), 1):
                assert_allclose(got[i], want[i], rtol=gap, atol=1e-9, err_msg=f"{name}: {what}")


def cases(*shapes):
    choices = {"layout": list(LAYOUTS), "errors": ERRORS, "weights": [None, "w"], "seed": range(100)}
    drawn = st.builds(Case, *shapes, **{name: st.sampled_from(values) for name, values in choices.items()})
    return drawn.filter(lambda case: case.possible)


SHAPES = [
    Case("scalar", ("unit", "year")),
    Case("kl", ("unit",), "x + price", "separated"),
    Case("precision", (), "x", "unavailable"),
    Case("logratio", (), "[x ~ cost]"),
]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.outcome)
@settings(max_examples=6, phases=[Phase.generate])
@given(data=st.data())
def test_every_route_gives_one_answer(shape, data):
    case = data.draw(cases(*map(st.just, shape[:4])))
    check(case, [name for name, route in ROUTES.items() if not (route.compiles or route.traced)])


@pytest.mark.parametrize("name", [name for name, route in ROUTES.items() if route.compiles or route.traced])
def test_so_do_the_routes_that_compile_programs_of_their_own(name):
    case = Case("kl", weights="w")
    check(case if ROUTES[name].suits(case) else SHAPES[0], [name])


def test_values_under_a_limit_are_drawn_alike_on_every_route():
    case = Case("limit", errors={"cluster": "firm"}, weights="w")
    assert (case.table().b == 0).any()
    check(case, ["group", "loaded", "loaded without rows"])


def test_an_outcomes_working_weights_are_not_taken_for_the_rows():
    check(Case("poisson", ("unit",)), ["by level", "folded by level"])


def test_instruments_beside_many_levels_have_the_same_intervals():
    check(Case("scalar", ("unit", "year"), "[x ~ cost]"), ["absorbed", "adjoint", "loaded adjoint"])


@pytest.mark.skipif("JAXCODA_GRID" not in os.environ, reason="The long run needs JAXCODA_GRID, a number of cases.")
@settings(max_examples=int(os.environ.get("JAXCODA_GRID", 1)), phases=[Phase.generate])
@given(cases(*map(st.sampled_from, (list(OUTCOMES), FACTORS, TERMS, EMPTY_CELLS))))
def test_the_whole_grid(case):
    check(case, ROUTES)


@pytest.mark.parametrize("values", [{}, MANY])
def test_units_change_no_error(values):
    case = Case("scalar", ("unit", "year"), layout="unbalanced")
    data, formula = case.table(), case.formula().replace("log(a)", "a")
    with constants(values):
        fits = {unit: jc.fit(formula, data.assign(a=unit * data.a)) for unit in (1, 1e-150, 1e150)}
        found = [
            numbers(pd.concat([fit.tidy(), fit.predict_interval(some(data))])) / unit for unit, fit in fits.items()
        ]
    assert_allclose(found[1:], found[:1] * 2)


@pytest.mark.parametrize("errors", [{"cluster": False}, {"cluster": "firm"}, {"vcov": "HC1"}])
def test_a_factor_needs_no_covariate_beside_it(errors, tmp_path):
    data = Case("scalar").table()
    want = numbers(jc.fit("log(a) ~ C(unit)", data, **errors).predict_interval(some(data)))
    with constants(MANY):
        fit = jc.fit("log(a) ~ 1 | unit", data, **errors)
        assert fit.tidy().empty and fit.cov_params().empty
        for rows in (True, False):
            fit.save(tmp_path / "fit", data=rows)
            assert_allclose(numbers(jc.load(tmp_path / "fit").predict_interval(some(data))), want, rtol=1e-5)


def test_levels_too_many_for_errors_leave_the_other_terms_their_tests():
    case = Case("scalar", ("unit", "year"))
    want = jc.fit(case.formula(), case.table()).wald_test("x = 0.4")
    with constants(MANY | {"sampling.MAX_WORK": 0}):
        fit = jc.fit(case.formula(), case.table())
        assert fit.wald_test("x = 0.4").p_value == pytest.approx(want.p_value)
        with pytest.raises(jc.DataError, match="coefficients that have errors"):
            fit.wald_test("C(unit)[T.3] = 0")


@pytest.mark.parametrize("terms", TERMS[1:3])
def test_a_promotion_in_one_row_borrows_its_error(terms):
    """That row is fitted almost exactly, so the error is all from the pooled model."""
    case = Case("kl", ("unit",), terms)
    data = case.table().assign(**{f"price_{part}": 1.0 * (7 * j == ROWS) for j, part in enumerate(PARTS)})
    data = data if ":" in terms else data.assign(price_b=0.0, price_c=0.0)
    want = jc.fit(case.formula(), data, **case.options).tidy().query("term.str.contains('price')")
    with constants(MANY):
        got = jc.fit(case.formula(), data, **case.options).tidy().query("term.str.contains('price')")
    assert_allclose(got.std_error, want.std_error, rtol=0.05)


@pytest.mark.parametrize(
    ("name", "sides"), {"NOTABLE": (0, 1), "NEGLIGIBLE": (0, 1), "MOST_UNITS": (400, 9999)}.items()
)
def test_the_shortcuts_of_large_samples_change_little(name, sides):
    """0.3% is what 400 degrees of freedom add to a width, and what a leverage of 0.006 adds to an error."""
    data, found = pd.concat([Case("kl", seed=seed).table() for seed in range(60)]), []
    for value in sides:
        with constants({name: value}):
            fit = jc.fit("a + b + c ~ x", data.assign(pair=np.arange(len(data)) // 2), cluster="pair")
            found.append(numbers(fit.tidy()))
    assert 0 < np.abs(found[0] / found[1] - 1).max() < 0.003
