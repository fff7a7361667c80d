"""An `Estimate` as a file, and back."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcoda.errors import DataError, check_count, collect_notices, warn
from jaxcoda.estimation.estimate import Estimate, Optimum, Saved
from jaxcoda.estimation.measures import measures
from jaxcoda.estimation.uncertainty import Resampling, Solved, Uncertainty
from jaxcoda.estimation.unpenalized import frozen
from jaxcoda.estimation.vcov import NeweyWest
from jaxcoda.inference.computed import Computed
from jaxcoda.inference.imputed import Imputed
from jaxcoda.inference.problems import estimate_problem, read_again
from jaxcoda.inference.weak import WeakInstruments
from jaxcoda.penalties import named_penalty
from jaxcoda.presentation.summary import sample_facts
from jaxcoda.storage.archive import pack, unpack
from jaxcoda.storage.covariance import read_covariance, read_weakness, without_rows, write_covariance, write_weakness
from jaxcoda.storage.lines import read_lines, write_lines
from jaxcoda.storage.parameters import (
    Arrays,
    checked,
    read_absences,
    read_model,
    read_vectors,
    write_model,
    write_vectors,
)
from jaxcoda.storage.plain import Plain
from jaxcoda.storage.sample import read_sample, text_columns, write_sample
from jaxcoda.storage.specification import read_specification, write_specification
from jaxcoda.storage.stored import StoredCovariance
from jaxcoda.storage.writing import check_writable, write_files

_SCALARS = {"objective": float, "converged": bool, "steps": int, "columns": int, "parameters": int}
_MEASURES = ("nobs", "llf", "parameters", "geometry", "rsquared", "error", "events")
_PENALTY = {"strength": float, "l1_ratio": float, "grouped": bool}


def save(estimate: Estimate, path: Any, data: bool) -> None:
    if not isinstance(data, bool | np.bool_):
        raise DataError(f"`data` says whether to save the rows fitted: True or False, not {type(data).__name__}.")
    check_writable(path := _as_path(path))
    write_files({path: to_bytes(estimate, data)})


def load(path: Any, max_bytes: int) -> Estimate:
    path, max_bytes = _as_path(path), check_count("max_bytes", max_bytes)
    try:
        return _read(*unpack(path, max_bytes))
    except Exception as error:  # zip, JSON, NumPy and pandas each have errors of their own for bad bytes
        if isinstance(error, DataError):
            reason = str(error)
        elif isinstance(error, OSError) and error.filename:
            reason = f"{error.strerror}."
        else:
            reason = f"It is damaged, or is not a saved fit ({type(error).__name__}: {error}). Copy or save it again."
        raise DataError(f"Cannot open {path}: {reason}") from error


def to_bytes(estimate: Estimate, data: bool, reading: dict[str, Any] | None = None) -> bytes:
    """`reading` is what the command line knows of the file that was fitted."""
    sample, penalty, vcov = estimate.sample if data else None, estimate.penalty, estimate.uncertainty.vcov
    specification, arrays = write_specification(estimate.spec, data=sample is not None)
    plain, found = Plain(arrays), measures(estimate)
    extras = {"limits": estimate.limits, "penalized": estimate.penalized}
    arrays |= {name: array for name, array in extras.items() if array is not None}
    form: dict[str, Any] = {name: plain.write(kind(getattr(estimate, name))) for name, kind in _SCALARS.items()}
    form |= {
        "specification": specification,
        "max_steps": estimate.max_steps,
        "vcov": "newey-west" if isinstance(vcov, NeweyWest) else vcov,
        "lags": int(vcov.lags) if isinstance(vcov, NeweyWest) else None,
        "penalty": None,
        "notices": list(estimate.notices),
        "measures": {name: plain.write(getattr(found, name)) for name in _MEASURES},
        "facts": sample_facts(estimate),
        "reading": how_read(estimate) | (reading or {}),
        "why_no_errors": estimate.uncertainty.missing,
        "rows": sample and write_sample(sample, plain),
    }
    if penalty is not None:
        form["penalty"] = {name: kind(getattr(penalty, name)) for name, kind in _PENALTY.items()}
        form["penalty"]["reference"] = plain.write(penalty.reference)
    errors, own = _write_parameters(estimate, sample is not None)
    form, arrays = form | errors, arrays | own
    if estimate.optimum is not None:
        errors, own = _write_parameters(estimate.for_shares, sample is not None)
        form["optimum"] = errors | {"correction": estimate.optimum.correction}
        arrays |= {f"optimum/{name}": array for name, array in own.items()}
    if estimate.anchored and sample is None:
        warn("Without its rows the fit has no residuals to keep, so its effects will start from the fitted shares.")
    form["anchored"] = estimate.anchored and sample is not None
    if estimate.lines is not None:
        form["lines"], own = write_lines(estimate.lines, estimate.spec, sample is not None)
        arrays |= own
    return pack(form, arrays)


def _write_parameters(estimate: Estimate, with_rows: bool) -> tuple[dict[str, Any], Arrays]:
    """The model and its errors."""
    model, uncertainty = estimate.model, estimate.uncertainty
    form: dict[str, Any] = {"covariance": None, "bootstrap": None}
    arrays = write_model(model)
    if estimate.absences is not None:
        arrays |= {f"absences/{name}": array for name, array in estimate.absences._asdict().items()}
    if isinstance(covariance := estimate.covariance, WeakInstruments):
        arrays |= write_weakness(covariance.weakness, model)
        covariance = covariance.inner
    if covariance is not None:
        if not (with_rows and isinstance(covariance, StoredCovariance)):
            form["errors_from_rows"] = with_rows
            covariance = without_rows(estimate, covariance, for_effects=not with_rows)
        form["covariance"], own = write_covariance(covariance, model)
        arrays |= own
        if uncertainty.vcov == "bootstrap":
            # In their own order, draws could be regressed on the seed's weights to give each row's influence.
            draws = uncertainty.draws if with_rows else uncertainty.draws[np.argsort(uncertainty.draws.sum(axis=1))]
            arrays |= write_vectors("draws", model, draws)
            form["bootstrap"] = {"seed": int(uncertainty.resampling.seed), "kind": uncertainty.resampling.kind}
    return form, arrays


def how_read(estimate: Estimate) -> dict[str, Any]:
    """What is known of how the table fitted was read: at least which columns are `texts`."""
    if estimate.saved:
        return estimate.saved.reading
    if estimate.lines is None or estimate.lines.sample is None:
        return {"texts": text_columns(estimate.require_sample())}
    return {"texts": [c for c in text_columns(estimate.lines.sample) if c in estimate.lines.spec.design.names.needed()]}


def _read(form: dict[str, Any], arrays: Arrays) -> Estimate:
    spec, plain = read_specification(form["specification"], arrays), Plain(arrays)
    model, penalty = frozen(read_model(spec, arrays)), form["penalty"]
    if penalty is not None:
        penalty = named_penalty(*(penalty[name] for name in ("strength", "l1_ratio", "grouped", "reference")))
    found = {name: plain.read(form["measures"].get(name)) for name in _MEASURES}
    shape, design = model.dense.full.shape, spec.design
    sample = form["rows"] and read_sample(form["rows"], plain, spec)
    if sample and len(design.absorbed) > 1 and design.null_effects is None:  # a file need not say which rows link
        design.link_levels(design.levels(design.variables(sample.frame, sample.available), sample.frame.index))
    estimate = Estimate(
        spec=spec,
        sample=sample,
        model=model,
        limits=checked(arrays, "limits", shape) if "limits" in arrays else None,
        notices=tuple(form["notices"]),
        penalty=penalty,
        penalized=penalty and checked(arrays, "penalized", shape),
        max_steps=form["max_steps"],
        lines=form.get("lines") and read_lines(form["lines"], arrays, spec, sample),
        anchored=bool(form.get("anchored") and sample and (spec.long or form.get("lines"))),
        saved=Saved(found, dict(form["facts"]), dict(form["reading"]), read_absences(model, arrays)),
        **{name: kind(plain.read(form[name])) for name, kind in _SCALARS.items()},
    )
    vcov = NeweyWest(form["lags"]) if form["vcov"] == "newey-west" else form["vcov"]
    if form["why_no_errors"]:
        return estimate.replace(uncertainty=Uncertainty(vcov=vcov, missing=form["why_no_errors"]))
    source = functools.partial(_solve_again, estimate, vcov)

    def errors(own: dict[str, Any], arrays: Arrays, debiased: bool) -> Uncertainty:
        stored = own["covariance"] and read_covariance(own["covariance"], arrays, model)
        if stored and "weakness/bias" in arrays:
            stored = WeakInstruments(stored, read_weakness(arrays, model), df=stored.df)
        draws, resampling = None, Resampling()
        if (drawn := own["bootstrap"]) is not None:
            draws = read_vectors("draws", model, arrays)
            resampling = Resampling(len(draws), drawn["seed"], drawn["kind"])
        stored = None if own.get("errors_from_rows") and sample else stored
        if spec.imputed and stored is None:
            return Imputed(vcov=vcov, source=functools.partial(_tables, estimate, vcov, debiased))
        return Computed(
            vcov=vcov, resampling=resampling, source=source, replicates=draws, stored=stored, debiased=debiased
        )

    optimum = None
    if plain_form := form.get("optimum"):
        own = {name.removeprefix("optimum/"): array for name, array in arrays.items() if name.startswith("optimum/")}
        optimum = Optimum(
            frozen(read_model(spec, own)),
            errors(plain_form, own, False),
            plain_form["correction"],
            read_absences(model, own),
        )
    return estimate.replace(uncertainty=errors(form, arrays, optimum is not None), optimum=optimum)


def _refit(estimate: Estimate, vcov: str | NeweyWest, debias: bool = False) -> Estimate:
    rules = {name: replaced.rule for name, replaced in estimate.spec.replaced.items()}
    with collect_notices():
        again = estimate_problem(read_again(estimate, rules or None), vcov, None, estimate.max_steps, debias=debias)
    if not np.isclose(again.objective, estimate.objective, rtol=1e-6, atol=1e-9):
        raise DataError(
            f"This needs a refit of the saved rows, which reaches the objective {again.objective:.8g} and not the "
            f"saved {estimate.objective:.8g}. Fit the model again from its table."
        )
    return again


def _tables(estimate: Estimate, vcov: str | NeweyWest, debias: bool) -> Sequence[Estimate]:
    """The estimates of the completed tables, which the seed gives again."""
    again = _refit(estimate, vcov, debias).uncertainty
    assert isinstance(again, Imputed)
    return again.tables


def _solve_again(estimate: Estimate, vcov: str | NeweyWest) -> Solved:
    """The whitened problem and its solution, which are no part of the format."""
    solved = _refit(estimate, vcov).require_solved()
    if not solved.model.link.linear:
        return solved
    # A loaded model holds its last part at 0, and the solver its largest.
    dense = solved.model.dense.replace(free=estimate.model.dense.free, slots=estimate.model.dense.slots)
    return Solved(solved.setup, solved.model.replace(dense=dense.from_full(solved.model.dense.full)))


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise DataError(f"`path` is the name of a file, such as 'model.jaxcoda'; not {path!r}.")
    return Path(os.path.expanduser(path))
