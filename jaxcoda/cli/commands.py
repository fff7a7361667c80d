"""The commands. Each imports what it needs when it runs."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxcoda as jc
from jaxcoda.cli import options as o
from jaxcoda.cli.console import messages, reworded, show, show_json, show_table
from jaxcoda.cli.options import option
from jaxcoda.cli.outputs import check_outputs
from jaxcoda.errors import DataError, unknown
from jaxcoda.storage.writing import write_files

MAX_REPLICATES = 100_000
VCOVS = "robust (the default; tv has bootstrap), classical, HC0, HC1, HC2, CR2, HC3, bootstrap or newey-west."
METHODS = (
    "kl (the default), js, hellinger, chi2, tv, logratio, dirichlet, zadr, multinomial or dirichlet_multinomial; for "
    "one column, logistic or poisson."
)
Report = Annotated[Path | None, option("--report", "OUT.html", "Write a self-contained report with plots.")]

app = typer.Typer(
    help="Regression on compositional data: shares, percentages and counts. Start with: jaxcoda demo",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _print_version(asked: bool) -> None:
    if asked:
        show(f"jaxcoda {jc.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, option("--version", None, "Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Carries the options that come before a command."""


@app.command()
def demo(report: Report = None) -> None:
    """Fit the 1992 UK election, print the results and write jaxcoda-demo.html."""
    from jaxcoda.cli.demo import run_demo

    with messages():
        run_demo(report)


@app.command()
def explore(
    file: o.File,
    parts: Annotated[list[str] | None, option("--parts", "NAME=A,B,C", "The parts, or a pattern: 'age=age_*'.")] = None,
    parts_in_rows: o.PartsInRows = None,
    samples: o.Samples = None,
    covariates: o.Covariates = None,
    rank: o.Rank = None,
    pool_rare: o.PoolRare = None,
    weights: o.Weights = None,
    zero_value: o.ZeroValue = None,
    zero_delta: o.ZeroDelta = None,
    zero_method: o.ZeroMethod = None,
    color: Annotated[str | None, option("--color", "COLUMN", "Color the rows in the report's plots.")] = None,
    report: Report = None,
    sheet: o.Sheet = None,
    decimal: o.DecimalMark = None,
    encoding: o.Encoding = None,
    missing: o.Missing = None,
    below_limit: o.BelowLimit = None,
    skip_rows: o.SkipRows = None,
    keep_totals: o.KeepTotals = False,
) -> None:
    """Take a first look at a composition: its variation, principal components, outliers and zeros."""
    typed = dict(locals())
    from jaxcoda.cli.model import ModelOptions

    with messages() as warnings_so_far:
        names = [*o.parse_parts(parts), *filter(None, [parts_in_rows])]
        if len(names) != 1:
            raise DataError("Name one composition, as in --parts soil=Cu,Ni,Zn.")
        if color and not report:
            raise DataError("--color needs --report.")
        check_outputs({"--report": report}, [file, covariates])
        columns = f"`{names[0]}` ~ {f'`{color}`' if color else 1}"  # the reader takes the columns that a formula names
        model = ModelOptions.of(dict.fromkeys(ModelOptions.__dataclass_fields__) | typed | {"formula": columns})
        table = model.read()
        zeros = model.arguments(table)["zeros"]
        if isinstance(zeros, dict) and list(zeros) != names:
            raise unknown("composition in `zeros`", min(set(zeros) - set(names)), names)
        rule = zeros[names[0]] if isinstance(zeros, dict) else zeros
        look = jc.explore(table.frame, table.parts[names[0]], rule, weights)
        if report:
            from jaxcoda.report import render_exploration

            page = render_exploration(look, source=table.source, notes=warnings_so_far(), color=color)
            write_files({report: page.encode(errors="replace")})
        show(f"{look}\n\nWrote {report}" if report else str(look))


@app.command()
def fit(
    file: o.File,
    formula: o.Formula,
    parts: o.Parts = None,
    parts_in_rows: o.PartsInRows = None,
    samples: o.Samples = None,
    covariates: o.Covariates = None,
    rank: o.Rank = None,
    pool_rare: o.PoolRare = None,
    by_part: o.ByPart = None,
    row: o.Row = None,
    part: o.Part = None,
    absent: o.AbsentLines = None,
    outside: o.Outside = False,
    unlabeled: o.Unlabeled = False,
    method: Annotated[str | None, option("--method", "NAME", METHODS)] = None,
    precision: o.Precision = None,
    total: Annotated[bool, option("--total", None, "Also model the row's total (logratio).")] = False,
    weights: o.Weights = None,
    vcov: Annotated[str | None, option("--vcov", "NAME", VCOVS)] = None,
    lags: Annotated[int | None, option("--lags", "N", "Newey-West errors, for rows in time order.", min=0)] = None,
    frequencies: o.Frequencies = None,
    strata: o.Strata = None,
    cluster: o.Cluster = None,
    no_cluster: Annotated[bool, option("--no-cluster", None, "Do not cluster by the first absorbed factor.")] = False,
    no_debias: Annotated[bool, option("--no-debias", None, "Leave a short panel's slopes uncorrected.")] = False,
    zero_value: o.ZeroValue = None,
    zero_delta: o.ZeroDelta = None,
    zero_method: o.ZeroMethod = None,
    available: o.Available = None,
    nest: o.Nests = None,
    between: o.Between = None,
    sequential: o.Sequential = False,
    penalty: Annotated[o.Penalty | None, option("--penalty", None, "Shrink the coefficients.")] = None,
    strength: Annotated[float | None, option("--strength", "X", "By default, chosen by cross-validation.")] = None,
    l1_ratio: Annotated[float | None, option("--l1-ratio", "X", "The lasso's share of an elastic net.")] = None,
    grouped: Annotated[bool, option("--grouped", None, "Keep or drop a covariate for all parts at once.")] = False,
    reference: Annotated[str | None, option("--reference", "PART", "Penalize log-ratios to this part.")] = None,
    max_steps: Annotated[int | None, option("--max-steps", "N", "The solver's most steps.", min=1, max=10**9)] = None,
    bootstrap: Annotated[
        int | None, option("--bootstrap", "N", "Errors from N bootstrap replicates.", min=2, max=MAX_REPLICATES)
    ] = None,
    seed: o.Seed = 0,
    predict: Annotated[Path | None, option("--predict", "NEW", "A file of new rows to predict.")] = None,
    predict_sheet: Annotated[str | None, option("--predict-sheet", "NAME", "The sheet of NEW.")] = None,
    out: o.Out = None,
    interval: o.Intervals = None,
    changed: Annotated[
        list[str] | None, option("--changed", "TERM", "List the parts that TERM changes, with q-values. Repeatable.")
    ] = None,
    against: Annotated[
        str, option("--against", "A,B", "What --changed takes as unchanged: median, clr or some parts.")
    ] = "median",
    markups: Annotated[str | None, option("--markups", "PRICE", "List each line's markup and marginal cost.")] = None,
    firm: Annotated[str | None, option("--firm", "COLUMN", "For --markups: each line's owner.")] = None,
    save: Annotated[Path | None, option("--save", "OUT.jaxcoda", "Save the fit, for predict or jc.load.")] = None,
    without_rows: Annotated[bool, option("--without-rows", None, "Leave the rows fitted out of --save.")] = False,
    json: o.Json = False,
    report: Report = None,
    sheet: o.Sheet = None,
    decimal: o.DecimalMark = None,
    encoding: o.Encoding = None,
    missing: o.Missing = None,
    below_limit: o.BelowLimit = None,
    skip_rows: o.SkipRows = None,
    keep_totals: o.KeepTotals = False,
) -> None:
    """Fit a regression to a file, and print its summary."""
    typed = dict(locals())
    from jaxcoda.cli.model import ModelOptions, choose_penalty, choose_vcov, cross_validated
    from jaxcoda.cli.predictions import as_text_file, file_facts, predictions, read_new_rows
    from jaxcoda.reading import Options

    with messages() as warnings_so_far:
        if (predict is None) != (out is None) or ((interval or predict_sheet) and predict is None):
            raise DataError("Predictions need both --predict NEW and --out OUT.csv.")
        if bootstrap and (vcov not in (None, "bootstrap") or lags is not None):
            raise DataError("--bootstrap sets the errors itself. Leave out --vcov and --lags.")
        if (without_rows and not save) or (against != "median" and not changed):
            raise DataError("--without-rows needs --save, and --against needs --changed.")
        if (markups or firm) and not (markups and firm and part):
            raise DataError("Markups need --markups PRICE, --firm COLUMN and a long table (--row and --part).")
        if cluster and no_cluster:
            raise DataError("Give either --cluster or --no-cluster.")
        check_outputs({"--out": out, "--report": report, "--save": save}, [file, covariates, predict])
        model = ModelOptions.of(typed)
        table = model.read(firm)
        arguments = {"method": model.methods([method], total)[0], "max_steps": max_steps, **model.arguments(table)}
        errors, shrinkage = choose_vcov(vcov, lags), choose_penalty(penalty, strength, l1_ratio, grouped, reference)
        if penalty and strength is None:
            shrinkage = cross_validated(shrinkage, formula, table, seed, **arguments)
        arguments |= {"cluster": False} if no_cluster else {}
        result = jc.fit(formula, table.frame, vcov=errors, penalty=shrinkage, debias=not no_debias, **arguments)
        notes = [note for note in warnings_so_far() if note not in map(reworded, result.estimate.notices)]
        facts = file_facts(result, table, model.reading) | {"available": available and str(available)}
        try:
            new = predict and read_new_rows(predict, result, facts, Options(predict_sheet, keep_totals=True), interval)
        except DataError as error:
            text = str(error).replace("with --sheet", "with --predict-sheet")
            raise DataError(text.replace("Add --decimal", "Use --save, and give jaxcoda predict --decimal")) from None
        if bootstrap or (result.vcov == "bootstrap" and result.penalty is None):
            result = result.bootstrap(bootstrap or 1000, seed)
        unchanged = against if against in ("median", "clr") else o.split_list(against)
        changes = {term: result.changed_parts(term, unchanged).sort_values("p_value") for term in changed or ()}
        at, offered = None if unlabeled else table.frame, arguments["available"]
        margins = result.markups(markups, firm, at, available=offered) if markups else None
        printed, files = _as_json(result) if json else _as_text(result), {}
        if save:
            from jaxcoda.storage.estimates import to_bytes

            files[save] = to_bytes(result.estimate, not without_rows, facts)
        if new and out:
            files[out] = as_text_file(predictions(result, new, facts, interval), out.suffix)
        if report:
            from jaxcoda.report import render

            files[report] = render(result, source=table.source, notes=notes, markups=margins).encode(errors="replace")
        write_files(files)
        if isinstance(printed, dict):
            printed |= {"changed_parts": changes} if changes else {}
            show_json(printed | ({"markups": margins} if markups else {}))
            return
        show(printed)
        for term, listed in changes.items():
            _show(listed, False, f"\nLog change of each part for a unit of {term} (against: {against})")
        if markups:
            _show(margins, False, f"\nMarginal cost, and the markup as a fraction of {markups} (owners: {firm})")
        for path in files:
            show(f"\nWrote {path}")


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A fit from --save or Fit.save.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The new rows, in a file such as fit reads.")],
    out: o.Out = None,
    interval: o.Intervals = None,
    sheet: o.Sheet = None,
    decimal: o.DecimalMark = None,
    encoding: o.Encoding = None,
    missing: o.Missing = None,
    below_limit: o.BelowLimit = None,
    skip_rows: o.SkipRows = None,
) -> None:
    """Predict new rows from a saved fit. Without --out, print them as CSV."""
    from jaxcoda.cli.model import file_options
    from jaxcoda.cli.predictions import as_text_file, predictions, read_new_rows

    with messages():
        from jaxcoda.storage.estimates import how_read

        check_outputs({"--out": out}, [model, new])
        options, result = file_options(sheet, decimal, encoding, missing, below_limit, skip_rows, True), jc.load(model)
        facts = how_read(result.estimate)
        table = predictions(result, read_new_rows(new, result, facts, options, interval), facts, interval)
        content = as_text_file(table, out.suffix if out else ".csv")
        write_files({out: content} if out else {})
        show(f"Wrote {out}" if out else content.decode("utf-8-sig").replace("\r\n", "\n")[:-1])


@app.command()
def compare(
    file: o.File,
    formula: o.Formula,
    methods: o.Methods = "kl,js,hellinger,chi2",
    folds: Annotated[str, option("--folds", "N|COLUMN", "How many folds, or a column of fold labels.")] = "10",
    repeats: Annotated[int, option("--repeats", "N", "How many random splits to average.", min=1, max=1000)] = 1,
    seed: o.Seed = 0,
    parts: o.Parts = None,
    parts_in_rows: o.PartsInRows = None,
    samples: o.Samples = None,
    covariates: o.Covariates = None,
    rank: o.Rank = None,
    pool_rare: o.PoolRare = None,
    by_part: o.ByPart = None,
    row: o.Row = None,
    part: o.Part = None,
    absent: o.AbsentLines = None,
    outside: o.Outside = False,
    precision: o.Precision = None,
    weights: o.Weights = None,
    frequencies: o.Frequencies = None,
    strata: o.Strata = None,
    cluster: o.Cluster = None,
    zero_value: o.ZeroValue = None,
    zero_delta: o.ZeroDelta = None,
    zero_method: o.ZeroMethod = None,
    available: o.Available = None,
    nest: o.Nests = None,
    between: o.Between = None,
    sequential: o.Sequential = False,
    json: o.Json = False,
    sheet: o.Sheet = None,
    decimal: o.DecimalMark = None,
    encoding: o.Encoding = None,
    missing: o.Missing = None,
    below_limit: o.BelowLimit = None,
    skip_rows: o.SkipRows = None,
    keep_totals: o.KeepTotals = False,
) -> None:
    """Score methods on a file by cross-validation."""
    typed = dict(locals())
    from jaxcoda.cli.model import ModelOptions

    with messages():
        model, column = ModelOptions.of(typed), None if folds.isdecimal() else folds
        table = model.read(column)
        chosen = model.methods([*o.split_list(methods)])
        split = int(folds) if column is None else model.by_row(table, column)
        scores = jc.compare_methods(formula, table.frame, chosen, split, repeats, seed, **model.arguments(table))
        _show(scores.reset_index(), json, "Mean divergence of a held-out row from its prediction (lower is better)")


@app.command()
def study(
    n: Annotated[str, option("--n", "N,...", "Sample sizes.")] = "100",
    n_parts: Annotated[str, option("--n-parts", "N,...", "Numbers of parts.")] = "4",
    n_covariates: Annotated[str, option("--n-covariates", "N,...", "Numbers of covariates.")] = "1",
    methods: o.Methods = "kl,js,hellinger,chi2",
    with_zeros: Annotated[bool, option("--with-zeros", None, "A quarter of the rows lose some parts.")] = False,
    with_outliers: Annotated[bool, option("--with-outliers", None, "5% of the rows become outliers.")] = False,
    replicates: Annotated[int, option("--replicates", "N", "Data sets a cell.", min=2, max=MAX_REPLICATES)] = 500,
    seed: o.Seed = 0,
    json: o.Json = False,
) -> None:
    """Simulate how far each method's coefficients fall from the truth."""
    from jaxcoda.reading.files import check_size

    with messages():
        axes = {"--n": n, "--n-parts": n_parts, "--n-covariates": n_covariates}
        sizes, widths, covariates = (o.whole_numbers(flag, text or "?") or [0] for flag, text in axes.items())
        check_size(cells=max(sizes) * (max(widths) + max(covariates)))
        names = o.split_list(methods)
        table = jc.bias_study(sizes, widths, covariates, names, with_zeros, with_outliers, replicates, seed)
        _show(table, json, "Mean distance of the alr coefficients from the truth (error), and its ratio to KL's")


def _show(table: Any, json: bool, title: str) -> None:
    if json:
        show_json(table)
    else:
        show(title)
        show_table(table)


def _as_text(fit: "jc.Fit") -> str:
    summary = fit.summary()
    return str(replace(summary, notes=list(map(reworded, summary.notes))))


def _as_json(fit: "jc.Fit") -> dict[str, Any]:
    facts = {name: getattr(fit, name) for name in ("formula", "nobs", "objective", "converged", "llf", "aic", "bic")}
    found = {"method": fit.method.name, **facts, "vcov": None if fit.penalty else str(fit.vcov)}
    found |= {"dropped": fit.dropped.tolist(), "coefficients": fit.tidy()}
    with contextlib.suppress(DataError):  # there is none, or a short panel hides it
        found["log_precision"] = fit.tidy_precision().drop(columns="part")
    if fit.estimate.spec.instrumented:
        found["first_stage"] = fit.first_stage.reset_index()
    if fit.penalty is not None:
        found |= {"strength": fit.penalty.strength, "selected": fit.selected}
    return found
