"""Time every public call and command on a small and a large table: its first call, and a repeat.

python benchmarks/calls.py [PATTERN ...] [--sizes SIZE ...] [--cpu] [--profile] [--list] [--write]

A pattern such as "fit.plot" or "markups" chooses the calls whose text holds it. Each size runs in one new process that
starts with no compiled programs, so a first call may reuse those of the calls above it. Choose it alone to see it cold.
A figure's time includes drawing it. Commands run in the same process, so theirs leave out Python's imports.
"""

import argparse
import contextlib
import cProfile
import functools
import importlib
import inspect
import io
import pstats
import re
import sys
import tempfile
import time
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from common import duration, empty_store, explain, in_new_process, machine, markdown, publish, simulate

import jaxcoda as jc


class Size(NamedTuple):
    rows: int
    parts: int
    levels: int


SIZES = {"small": Size(100, 4, 3), "large": Size(50_000, 6, 10), "wide": Size(300, 60, 3)}
DEFAULT_SIZES = ["small", "large"]
SLOW_FIRST, SLOW_REPEAT = 4.0, 1.0
"""The seconds from which a call has a line of its own in the manual."""

INPUTS = {
    "data": "people(n, D, levels)",
    "lines": "products(n, D)",
    "Y": "data.filter(regex='^y')",
    "X": "data[['x0', 'x1']]",
    "Z": "Y.assign(y0=Y.y0.where(Y.y0 > Y.y0.quantile(0.1), 0))",
    "censored": "data.assign(c0=data.c0.where(data.c0 > 0.5, 0))",
    "counts": "data.assign(**np.ceil(200 * D * Y))",
    "coordinates": "jc.ilr(Y)",
    "signs": "pd.DataFrame(np.sign(simplex.pivot_basis(D)), Y.columns)",
    "nests": "{'a': ['y0', 'y1'], 'b': ['y2', 'y3']}",
    "fit": "jc.fit(F, data, parts=P)",
    "ols": "jc.fit(F, data, parts=P, method='logratio')",
    "amounts": "jc.fit(F, data, parts=P, method=jc.LogRatio(total=True))",
    "dirichlet": "jc.fit(F, data, parts=P, method='dirichlet')",
    "boot": "fit.bootstrap(20)",
    "nested": "jc.fit('y0 + y1 + y2 + y3 ~ x0', data, nests=nests)",
    "panel": "jc.fit('y ~ x0 | unit', data, parts=P)",
    "replaced": "jc.fit('x1 ~ x0 + c', censored, parts=P, zeros=jc.ZeroReplacement(value=0.2))",
    "cox": "jc.fit('Surv(time, dead) ~ x0 + c', data, parts=P)",
    "logit": "jc.fit(DEMAND, lines, long=jc.Long('market', 'product', outside=True, unlabeled=True))",
    "brands": "jc.fit('share ~ price + size', lines, long=jc.Long('market', 'product'), by_part=['price', 'size'])",
    "path": "jc.fit_path(F, data, parts=P, folds=5, strengths=10)",
    "lasso": "path.fit()",
    "groups": "jc.fit_groups('y ~ x0', data, 'unit', parts=P)",
    "look": "jc.explore(data.assign(**Z), 'y*', jc.ZeroReplacement(delta=1e-9))",
    "batch": "jc.fit_batch(Y, X)",
    "table": "jc.table([fit, ols])",
    "regressor": "sklearn.CompositionalRegressor().fit(X, Y)",
    "transformer": "sklearn.LogRatioTransformer().fit(Y)",
    "csv": "data.to_csv('data.csv', index=False, float_format='%.6g') or 'data.csv'",
    "saved": "fit.save('saved.jaxcoda') or 'saved.jaxcoda'",
    "y": "jnp.asarray(jc.closure(Y))",
    "x": "jnp.asarray(X.assign(one=1.0))",
    "z": "jnp.log(y)",
    "start": "models.LogitShares(jnp.zeros((3, D - 1)))",
}
"""What the calls read. Each is made on first use, untimed."""

CALLS = {
    "jaxcoda": """
        jc.fit(F, data, parts=P).tidy()
        jc.fit(F, data, parts=P, method=jc.LogRatio()).tidy()
        jc.fit(F, data, parts=P, method=jc.Dirichlet()).tidy()
        jc.fit(F, data.assign(**Z), parts=P, method=jc.ZADR()).tidy()
        jc.fit(F, counts, parts=P, method=jc.DirichletMultinomial()).tidy()
        jc.fit(F, data, parts=P, method=jc.FDivergence(triangular)).tidy()
        jc.fit(F, data, parts=P, vcov=jc.NeweyWest(3)).tidy()
        jc.fit(F, data, parts=P, penalty=jc.Lasso(0.001))
        jc.fit(F, data, parts=P, penalty=jc.Ridge(0.001))
        jc.fit(F, data, parts=P, penalty=jc.ElasticNet(0.001, 0.5))
        jc.fit('y0 + y1 + y2 + y3 ~ x0', data, nests=jc.Nests(nests)).tidy()
        jc.fit('y ~ x0 | unit', data, parts=P).tidy()
        jc.fit('x1 ~ x0 + c', censored, parts=P, zeros=jc.ZeroReplacement(value=0.2)).tidy()
        jc.fit('x1 ~ x0 + c', censored, parts=P, zeros=jc.BelowLimit({'c0': 0.5})).tidy()
        jc.fit(DEMAND, lines, long=jc.Long('market', 'product', outside=True, unlabeled=True)).tidy()
        jc.fit_path(F, data, parts=P, folds=5, strengths=10)
        jc.fit_groups('y ~ x0', data, 'unit', parts=P); jc.fit_batch(Y, X)
        jc.compare_methods(F, data, ['kl', 'logratio'], 5, parts=P); jc.bias_study([n], [D], [1], ['kl'], replicates=20)
        jc.explore(data, 'y*'); jc.table([fit, ols]); jc.load(saved); jc.read(csv)
        jc.closure(Y); jc.clr(Y); jc.alr(Y); jc.ilr(Y); jc.balances(Y, signs)
        jc.clr_inv(Y); jc.alr_inv(coordinates); jc.ilr_inv(coordinates)
        jc.replace_zeros(Z, delta=1e-9); jc.impute(Z, {'y0': Y.y0.quantile(0.1)})
        jc.amalgamate(data, nests); jc.pool_rare(Z, 'y*', 0.95)
    """,
    "Fit": """
        fit.formula; fit.method; fit.objective; fit.converged; fit.steps; fit.vcov; fit.penalty; fit.nobs; fit.dropped
        fit.model; fit.params; fit.bse; fit.pvalues; fit.cov_params(); fit.conf_int(); fit.tidy(); fit.summary()
        repr(fit.summary()); fit.summary()._repr_html_(); fit.for_maketables(); fit.save('fit.jaxcoda')
        fit.rsquared; fit.fittedvalues; fit.residuals(); fit.predict(data); fit.predict_interval(data)
        fit.predict_interval(data, 'prediction'); dirichlet.predict_interval(data, 'prediction')
        fit.term_tests(); fit.joint_test(['x0', 'group']); fit.wald_test('x0[y0] = x0[y1]'); fit.changed_parts('x0')
        fit.variables; fit.elasticities('x1'); fit.elasticities('c'); fit.elasticities('x1', average=False)
        fit.elasticities('x1', average='aggregate'); fit.elasticities('x1', at=data, by='unit')
        fit.elasticity_differences('c', 'y0'); fit.share_ratio_elasticities('c')
        fit.variation_table('c', data, direction='c0'); fit.scenario('x0', 'center'); fit.scenario('x0', data)
        fit.reallocate('c', 0.001, 'c0', 'c1'); fit.contrasts('group'); fit.compare(data, data.assign(x0=0))
        ols.llf; ols.aic; ols.bic; ols.anova(); ols.residual_covariance; amounts.predict_amounts(data)
        dirichlet.precision; dirichlet.tidy_precision(); lasso.penalized_params; lasso.selected
        fit.bootstrap(20); boot.draws; boot.bias; boot.failed; boot.elasticities('x1')
        nested.dissimilarity; nested.iia_test(); panel.absorbed; replaced.zero_sensitivity([0.1, 0.2])
        cox.concordance; cox.hazards_test(); cox.survival('center')
        brands.elasticities('price'); brands.elasticities('price', own=True, average=False)
        logit.first_stage; logit.overidentification_test(); logit.anchored(); logit.predict(lines)
        logit.elasticities('price'); logit.elasticities('price', average=False); logit.elasticities('price', own=True)
        logit.diversion('price'); logit.markups('price', 'firm', lines); logit.surplus('price')
        logit.willingness_to_pay('price'); logit.compare(lines, lines.assign(price=lines.price + 1)); fit.plot
    """,
    "Plots": """
        fit.plot.coefficients(); fit.plot.changed_parts('x0'); fit.plot.elasticities('x1'); fit.plot.bounds('c')
        fit.plot.differences('c', 'y0'); fit.plot.share_ratios('c'); fit.plot.contrasts('group')
        fit.plot.scenario('x0', 'center'); fit.plot.reallocate('c', [0.001, 0.002], 'c0', 'c1'); fit.plot.diagnostics()
        fit.plot.ternary('c', 'center', direction='c0'); fit.plot.simplex_path('c', 'center', direction='c0')
        cox.plot.survival('center'); cox.plot.reallocate('c', 0.001); cox.plot.diagnostics()
        logit.plot.elasticities('price'); logit.plot.diversion('price'); logit.plot.markups('price', 'firm', lines)
    """,
    "PenaltyPath": """
        path.strengths; path.validated; path.cv; path.best; path.one_se; path.paths; path.search; path.coefficients
        path.norms; path.fit(); path.plot()
    """,
    "BatchFit": "batch.failed",
    "GroupFits": "groups.tidy(); groups[0]",
    "Exploration": "look.dropped; look.zeros; look.zero_patterns; look.outliers(); look.summary(); look.plot",
    "ExplorationPlots": "look.plot.biplot('x0'); look.plot.variation(); look.plot.ternary(); look.plot.zeros()",
    "ModelTable": "repr(table); table.to_html(); table.to_latex(); table.to_markdown()",
    "report": """
        report.render(fit); report.render(cox); report.render(logit); report.render_exploration(look)
    """,
    "CompositionalRegressor": """
        sklearn.CompositionalRegressor().fit(X, Y); regressor.predict(X); regressor.score(X, Y); regressor.set_params()
    """,
    "LogRatioTransformer": """
        sklearn.LogRatioTransformer().fit(Y); transformer.transform(Y); transformer.get_feature_names_out()
        transformer.inverse_transform(coordinates.to_numpy())
    """,
    "commands": """
        command('demo'); command('explore', csv, '--parts', 'y=y*'); command('fit', csv, F, *PARTS)
        command('predict', saved, csv); command('compare', csv, F, *PARTS, '--methods', 'kl,logratio', '--folds', '5')
        command('study', '--n', str(n), '--n-parts', str(D), '--methods', 'kl', '--replicates', '20')
    """,
    "datasets": "datasets.names(); datasets.describe('castle'); datasets.load('castle')",
    "arrays": """
        simplex.closure(y); simplex.perturb(y, y); simplex.difference(y, y); simplex.power(y, 2.0); simplex.inner(y, y)
        simplex.norm(y); simplex.distance(y, y); simplex.clr(y); simplex.clr_inv(z); simplex.alr(y); simplex.alr_inv(z)
        simplex.ilr(y); simplex.ilr_inv(z); simplex.center(y); simplex.variation(y); simplex.path(y, y[0], 0.5)
        simplex.partition_basis(signs.values); simplex.balance_contrasts(signs.values); simplex.helmert_basis(D)
        simplex.pivot_basis(D); simplex.apply_matrix(np.eye(D), y); simplex.vertex(D, 0)
        simplex.transition(D, 'clr', 'ilr'); simplex.convert_coefficients(z, 'clr', 'ilr')
        simplex.convert_covariance(np.eye(D), 'clr', 'ilr')
        losses.kl(y, z); losses.js(y, z); losses.hellinger(y, z); losses.chi2(y, z); losses.tv(y, z)
        losses.aitchison(y, z); losses.dirichlet(y, z, 1.0); losses.zadr(y, z, 1.0)
        losses.dirichlet_multinomial(y, z, 1.0)
        jax.vmap(models.LogitShares(start.coef))(x); jax.vmap(models.Linear(start.coef[:, :1]))(x)
        jax.vmap(nested.model)(x[:, :2]); jax.vmap(partial(elasticities.jacobian, start, log=False))(x[:2000])
        optim.minimize(start, losses.kl, x, y); optim.newton().init(start); optim.proximal(jc.Lasso(0.1), 0.1).init(x)
    """,
}
"""Each call as it is typed. Those of a result's members are under the name of its class."""

CARRIERS = {"ConvergenceError", "DataError", "Loss", "Outcome", "Solution", "Status", "Summary", "Test"}
"""Public classes that only carry a result, or are there to be subclassed."""
MODULES = ["sklearn", "report", *(name for name in jc.__all__ if inspect.ismodule(getattr(jc, name)))]


def people(n: int, D: int, levels: int) -> pd.DataFrame:
    """Shares y, a composition c of three parts, two numbers, a factor, units of 25 rows, and a time to death."""
    rng, (y, x) = np.random.default_rng(1), simulate(n, 5, D)
    amounts, cells = pd.DataFrame(y * rng.lognormal(size=(n, 1))), pd.DataFrame(np.exp(x[:, 2:] / 2))
    data = amounts.add_prefix("y").join(cells.add_prefix("c"))
    columns = {"x0": x[:, 0], "x1": np.exp(x[:, 1] / 2), "group": np.char.add("g", (np.arange(n) % levels).astype(str))}
    return data.assign(**columns, unit=np.arange(n) // 25, time=rng.exponential(1, n), dead=rng.integers(2, size=n))


def products(n: int, D: int) -> pd.DataFrame:
    """About n lines in markets of D products, whose price has two instruments."""
    rng, n = np.random.default_rng(0), max(n // D, 20) * D
    z0, z1, size, quality = rng.normal(size=(4, n))
    price, (market, product) = 5 + 0.4 * (z0 + z1) + 0.3 * quality, np.divmod(np.arange(n), D)
    odds = np.exp(3 + 0.5 * size - price + 0.5 * quality)
    share = odds / (1 + np.bincount(market, odds)[market])
    columns = {"market": market, "product": product, "firm": product // 2, "share": share, "price": price}
    return pd.DataFrame(columns | {"size": size, "z0": z0, "z1": z1})


def triangular(ratio: jax.Array) -> jax.Array:
    return (ratio - 1) ** 2 / (ratio + 1)


def command(*words: str) -> None:
    from jaxcoda.cli.commands import app

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
        if app(list(words), standalone_mode=False):
            raise RuntimeError(said.getvalue())


def calls() -> list[str]:
    return [call.strip() for block in CALLS.values() for call in re.split("[;\n]", block) if call.strip()]


def untimed() -> list[str]:
    """The public names that no call has."""
    from jaxcoda.cli.commands import app

    def own(owner: Any, home: str) -> list[str]:
        """The functions and properties of a module or a class that are defined in `home`."""
        members = {name: getattr(owner, name, None) for name in dir(owner) if not name.startswith("_")}
        code = {name: getattr(m, "fget", getattr(m, "func", m)) for name, m in members.items()}
        return [name for name, f in code.items() if inspect.isfunction(f) and re.fullmatch(home, f.__module__)]

    modules = {name: importlib.import_module(f"jaxcoda.{name}") for name in MODULES}
    everything = "\n".join(calls())
    wanted = {f"'{entry.callback.__name__}'": CALLS["commands"] for entry in app.registered_commands}
    for prefix, module in {"jc": jc, **modules}.items():
        for name in set(getattr(module, "__all__", None) or own(module, module.__name__)) - CARRIERS - set(MODULES):
            if name in CALLS:
                wanted |= {f"{name}.{member}": CALLS[name] for member in own(getattr(module, name), "jaxcoda.*")}
            else:
                wanted[f"{prefix}.{name}"] = everything
    return sorted(name for name, text in wanted.items() if not re.search(rf"[.(]{name.split('.')[-1]}(?!\w)", text))


def measure(size: Size, chosen: list[str], cpu: bool, profile: bool) -> dict[str, tuple[float, float] | str]:
    """Each call's first and repeat seconds, or why it failed."""
    from matplotlib.figure import Figure

    names = {"jc": jc, "jax": jax, "jnp": jnp, "np": np, "pd": pd, "partial": functools.partial}
    names |= {own.__name__: own for own in (people, products, triangular, command)}
    names |= {name: importlib.import_module(f"jaxcoda.{name}") for name in MODULES}
    names |= {"n": size.rows, "D": size.parts, "levels": size.levels, "F": "y ~ x0 + log(x1) + c + group"}
    names |= {"P": {"y": "y*", "c": "c*"}, "PARTS": ["--parts", "y=y*", "--parts", "c=c*"]}
    names["DEMAND"] = "share ~ size + [price ~ z0 + z1]"
    clock, found = time.process_time if cpu else time.perf_counter, {}

    def prepared(text: str) -> Any:
        code = compile(text, "<call>", "eval")
        for name in re.findall(r"(?<![.\w])\w+", re.sub("'.*?'", "", text)):
            if name in INPUTS and name not in names:
                names[name] = eval(prepared(INPUTS[name]), names)
        return code

    def seconds(code: Any) -> float:
        start = clock()
        if isinstance(result := jax.block_until_ready(eval(code, names)), Figure):
            result.savefig(io.BytesIO())
        return clock() - start

    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for call in chosen:
            try:
                first, repeats = seconds(code := prepared(call)), [seconds(code)]
                while sum(repeats) < 0.05 and len(repeats) < 5:
                    repeats.append(seconds(code))
                found[call] = first, float(np.median(repeats))
            except Exception as error:
                found[call] = explain(error)
            print(f"{size.rows:>6} x {size.parts:<4}{cell(found[call]):>20}  {call}", flush=True)
            if profile and not isinstance(found[call], str):
                with cProfile.Profile() as profiler:
                    seconds(code)
                pstats.Stats(profiler).sort_stats("cumtime").print_stats("jaxcoda/", 20)
    return found


def cell(times: tuple[float, float] | str) -> str:
    return times if isinstance(times, str) else " / ".join(map(duration, times))


def overview(found: dict[str, dict[str, tuple[float, float]]]) -> str:
    """The median call, then the slow ones."""
    headings = [f"{SIZES[size].rows:,} rows, {SIZES[size].parts} parts" for size in found]
    times = np.array([list(own.values()) for own in found.values()]).swapaxes(0, 1)
    slow, chosen = (times >= (SLOW_FIRST, SLOW_REPEAT)).any(axis=(1, 2)), next(iter(found.values()))
    rows = {f"The median of {len(times)} calls": np.median(times, axis=0)}
    rows |= {"Nine in ten take at most": np.quantile(times, 0.9, axis=0)}
    rows |= {f"`{call}`": own for call, own, listed in zip(chosen, times, slow, strict=True) if listed}
    table = pd.DataFrame([[name, *map(cell, own)] for name, own in rows.items()], columns=["First / repeat", *headings])
    return f"{markdown(table)}\n\nMeasured on {machine()}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="default: all")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=DEFAULT_SIZES, help="wide has 60 parts")
    parser.add_argument("--cpu", action="store_true", help="count the processor's time, for a busy machine")
    parser.add_argument("--profile", action="store_true", help="show where a repeat's time goes")
    parser.add_argument("--list", action="store_true", help="name the calls")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if missing := untimed():
        sys.exit(f"These public names need an entry in CALLS: {', '.join(missing)}")
    if not (chosen := [call for call in calls() if any(text in call for text in options.patterns or [""])]):
        parser.error("no call matches; see --list")
    if options.list:
        print("\n".join(chosen))
        return
    if options.write and (options.patterns or options.cpu or options.sizes != DEFAULT_SIZES):
        parser.error("--write replaces the whole table, so it needs every call at the default sizes, by the clock")
    found = {}
    for size in options.sizes:
        with empty_store():
            found[size] = in_new_process(measure, SIZES[size], chosen, options.cpu, options.profile)
    if failed := {call for own in found.values() for call, times in own.items() if isinstance(times, str)}:
        sys.exit(f"Failed: {'; '.join(sorted(failed))}")
    publish("performance.md", "calls", overview(found), options.write)


if __name__ == "__main__":
    main()
