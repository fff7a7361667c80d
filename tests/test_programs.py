"""Compiled programs are kept between processes, and never at the cost of a wrong, stale or foreign one."""

import contextlib
import functools
import gc
import os
import pickle
import sys
import warnings
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from numpy.testing import assert_allclose, assert_array_equal
from samples import simulated

import jaxcoda as jc
from jaxcoda import losses, simplex
from jaxcoda.runtime import fingerprint, host, internals, programs, sources, store
from jaxcoda.runtime.host import host_jit

X = np.array([[1.0, 2.0, 4.0]])
clr = host_jit(simplex.clr)
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs owners, modes and resource limits")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty store, without JAX's own cache in its way."""
    monkeypatch.delenv("JAXCODA_NO_CACHE")
    monkeypatch.setenv("JAXCODA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(programs, "_programs", OrderedDict())
    theirs = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False), reset_cache()
    yield tmp_path / "programs"
    jax.config.update("jax_enable_compilation_cache", theirs), reset_cache()


@pytest.fixture
def compiles(folder, monkeypatch):
    """A function that makes a call as a new process would, and says whether it had to compile."""
    traced, trace = [], programs.trace
    monkeypatch.setattr(programs, "trace", lambda *call: traced.append(call) or trace(*call))

    def compiles():
        programs._programs.clear(), traced.clear()
        assert_allclose(clr(X), np.log(X / 2), atol=1e-12)
        return bool(traced)

    return compiles


def test_a_program_is_compiled_once_unless_the_store_is_turned_off(compiles, folder, monkeypatch):
    monkeypatch.setenv("JAXCODA_NO_CACHE", "1")
    assert compiles() and not folder.exists()
    monkeypatch.delenv("JAXCODA_NO_CACHE")
    assert compiles() and not compiles()
    monkeypatch.setenv("JAXCODA_NO_CACHE", "1")
    assert compiles()


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:999] + bytes([b[999] ^ 1]) + b[1000:]]
)
def test_a_damaged_entry_is_replaced_in_silence(compiles, folder, damage, capfd):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles() and not compiles() and capfd.readouterr() == ("", "")


def test_an_entry_under_another_name_is_not_run(compiles, folder):
    host_jit(simplex.closure)(X)
    (other,) = folder.iterdir()
    compiles()
    other.replace(*set(folder.iterdir()) - {other})
    assert compiles()


def test_xlas_false_alarm_about_tuning_preferences_is_muted(compiles, folder, capfd, monkeypatch):
    compiles()
    (entry,) = folder.iterdir()
    content = store.read(folder, entry.stem)
    if (start := content.rfind(b",+sse")) < 0:
        pytest.skip("only on x86")
    alarming = b",+prefer-no-gather,+".ljust(content.index(b",", start + 21) - start, b"x")
    store.write(folder, entry.stem, content[:start] + alarming + content[start + len(alarming) :])
    assert not compiles() and capfd.readouterr() == ("", "")
    monkeypatch.setattr(internals, "muted", contextlib.nullcontext)
    assert not compiles() and "prefer-no-gather" in capfd.readouterr().err


@posix
@pytest.mark.parametrize("fault", ["open folder", "open file", "link", "owner"])
def test_nothing_is_loaded_that_another_user_could_have_written(compiles, folder, fault, monkeypatch):
    compiles()
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    elif fault == "link":
        folder.symlink_to(folder.rename(folder.with_name("elsewhere")))
    else:
        (folder if fault == "open folder" else entry).chmod(0o770)
    assert compiles()


@posix
def test_a_full_disk_leaves_nothing_behind(compiles, folder):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        assert compiles()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(folder.iterdir())


def test_a_read_only_disk_still_serves_and_a_folder_that_cannot_be_made_costs_only_time(compiles, folder, monkeypatch):
    def refuse(*_):
        raise OSError("Read-only file system")

    compiles()
    monkeypatch.setattr(os, "utime", refuse)
    assert not compiles()
    monkeypatch.setenv("JAXCODA_CACHE_DIR", __file__)
    assert compiles()


def test_the_entries_that_were_used_longest_ago_are_deleted(folder, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 3500)
    (store.private_folder() / "notes.txt").write_bytes(bytes(5000))
    for time, key in enumerate("abc"):
        store.write(folder, key, bytes(1000))
        os.utime(folder / f"{key}.program", (time, time))
    store.read(folder, "a")
    store.write(folder, "d", bytes(1000))
    store.write(folder, "too large", bytes(4000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "d", "notes"]


def test_concurrent_writers_never_show_half_an_entry(folder):
    def write_and_read(number):
        store.write(folder, "key", bytes([number]) * 100_000)
        return store.read(folder, "key")

    store.private_folder()
    with ThreadPoolExecutor(4) as pool:
        assert all(content == content[:1] * 100_000 for content in pool.map(write_and_read, range(100)))
    assert len(list(folder.iterdir())) == 1


CHANGES = {
    "source": lambda patch: patch.setattr(sources, "_digest", lambda: "other"),
    **{name: lambda patch, name=name: patch.setattr(f"{name}.__version__", "99") for name in ("jaxlib", "equinox")},
    "options": lambda patch: patch.setitem(host._ANY, "xla_cpu_prefer_vector_width", 256),
    "flags": lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
    "processor": lambda patch: patch.setattr(fingerprint, "_processor", lambda: ["other"]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_program_outlives_what_it_was_made_from(compiles, change, monkeypatch):
    compiles()
    CHANGES[change](monkeypatch)
    assert compiles() and not compiles()


def test_a_setting_that_changes_tracing_gets_its_own_program(compiles):
    draw = host_jit(lambda seed: jax.random.uniform(jax.random.key(seed), 4))
    compiles()
    usual = draw(0)
    with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
        assert not np.array_equal(draw(0), usual) and compiles()


def test_a_process_whose_source_was_edited_under_it_leaves_the_store_alone(compiles, folder, tmp_path, monkeypatch):
    (source := tmp_path / "module.py").write_text("old")
    monkeypatch.setattr(sources, "_AT_IMPORT", sources._stamps([str(source)]))
    monkeypatch.setattr(sources, "_digest", functools.cache(sources._digest.__wrapped__))
    assert compiles() and not compiles()
    before = sources.source_digest()
    source.write_text("newer")
    assert compiles() and compiles() and len(list(folder.iterdir())) == 1
    assert sources._digest.__wrapped__() != before


def own_function(t):
    return (t - 1) ** 2


@dataclass(frozen=True)
class OwnLoss(losses.KL):
    pass


class OwnModule(eqx.Module):
    value: int


OWN = {
    "function": jc.FDivergence(own_function),
    "lambda": jc.FDivergence(lambda t: t),
    "jitted": jax.jit(own_function),
    "partial": jax.tree_util.Partial(own_function),
    "disguised": functools.wraps(simplex.clr)(lambda x: x),
    "subclass": OwnLoss(),
    "method": OwnLoss().row_loss,
    "optimizer": optax.adam(0.1),
    "module": OwnModule(0),
}


@pytest.mark.parametrize("name", OWN)
def test_a_users_own_code_has_no_fingerprint(name):
    with pytest.raises((pickle.PicklingError, AttributeError)):
        fingerprint.fingerprint((losses.KL(), {"inside": OWN[name]}))


def test_a_users_own_code_runs_and_is_not_stored(folder):
    assert_allclose(host_jit(own_function)(X), (X - 1) ** 2)
    assert_allclose(host_jit(simplex.closure)(X), X / 7)
    assert len(list(folder.iterdir())) == 1


def test_static_arguments_by_position_or_name_and_the_types_of_the_others_choose_the_program():
    scaled = host_jit(lambda x, times, plus=0: {"sum": sum([x] * times) + plus}, static_argnames="times")
    assert_array_equal([scaled(X, 2)["sum"], scaled(X, times=3, plus=1)["sum"]], [2 * X, 3 * X + 1])
    assert scaled(X.astype(int), 2)["sum"].dtype == int and scaled(X, 2, 0.5)["sum"][0, 0] == 2.5


def test_an_option_that_xla_does_not_know_is_dropped(compiles, monkeypatch):
    monkeypatch.setitem(host._ANY, "xla_cpu_no_such_option", True)
    assert compiles() and not compiles()


def test_memory_is_known_without_running_or_allocating():
    outer = host_jit(lambda x, copies: jax.numpy.outer(x, jax.numpy.tile(x, copies)), static_argnames="copies")
    memory = outer.memory_analysis(jax.ShapeDtypeStruct((100_000,), np.float64), 2)
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (8 * 10**5, 16 * 10**10)


def test_shapes_are_kept_without_compiling(folder, monkeypatch):
    monkeypatch.setattr(programs, "_compile", None)
    assert clr.eval_shape(X) == jax.ShapeDtypeStruct((1, 3), np.float64)
    programs._programs.clear()
    monkeypatch.setattr(programs, "trace", None)
    assert clr.eval_shape(X) == jax.ShapeDtypeStruct((1, 3), np.float64)


def test_a_program_runs_where_the_user_has_turned_jit_off(compiles):
    with jax.disable_jit():
        assert compiles() and not compiles()


def test_programs_that_were_used_longest_ago_are_freed(folder, monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 2)
    double = host_jit(lambda x: 2 * x)
    double(np.ones(1))
    (first,) = (weakref.ref(slot[0].compiled) for slot in programs._programs.values())
    alive = len(jax.devices()[0].client.live_executables())
    for size in range(2, 8):
        assert_allclose(double(np.ones(size)), 2)
    gc.collect()
    assert first() is None and len(jax.devices()[0].client.live_executables()) <= alive + 1


def test_jaxs_traces_of_its_own_functions_are_freed_and_the_users_stay_compiled(folder, monkeypatch):
    from jax._src.interpreters.partial_eval import trace_to_jaxpr

    monkeypatch.setattr(programs, "MAX_PROGRAMS", 2)
    traces, total = [], host_jit(lambda x: jax.numpy.sum(jax.numpy.sin(x) + x))
    own = jax.jit(lambda x: traces.append(x.shape) or jax.numpy.sin(x))
    own(X), jax.eval_shape(own, X)
    held = []
    for size in range(7103, 7113):  # that no other test has, since JAX does not trace a shape again
        total(np.ones(size)), gc.collect()
        held.append(trace_to_jaxpr.cache_info().currsize)
    own(X), jax.eval_shape(own, X)
    assert max(held[-2:]) <= max(held[2:4]) and traces == [X.shape]


def tour():
    data = simulated().rename(columns={"x": "secret_x", "a": "secret_a"})
    data = data.assign(unit=np.arange(50) // 10, kind=["secret_level", "other"] * 25)
    parts = ["secret_a", "b", "c"]
    left = " + ".join(parts)
    fit = jc.fit(f"{left} ~ np.exp(secret_x) + C(kind)", data)
    with warnings.catch_warnings(action="ignore"):
        pinned = jc.fit(fit.formula, data.assign(c=data.c * (data.kind == "other")))
    nests = {"secret_nest": parts[:2], "alone": ["c"]}
    lines, low = data.assign(line=np.arange(50)), data.c.quantile(0.2)
    results = [
        fit.bse,
        fit.elasticities("secret_x"),
        fit.contrasts("kind"),
        pinned.contrasts("kind"),
        pinned.elasticities("secret_x", "dydx"),
        jc.fit(fit.formula, data.assign(c=data.c * (data.c > low)), zeros=jc.BelowLimit({"c": low})).params,
        fit.bootstrap(8).draws,
        jc.fit(fit.formula, data, strata="unit").bootstrap(8).draws,
        jc.fit_batch(data[parts], data[["z"]], "logratio", np.ones((2, 50))).params,
        jc.fit_path(f"{left} ~ secret_x + z", data, folds=2).best,
        jc.fit(f"{left} ~ secret_x | unit", data).bse,
        jc.fit(f"{left} ~ secret_x", data, nests=nests).tidy(),
        jc.fit(f"{left} ~ z | unit", data.assign(unit=np.arange(50) // 3), method="js").params,
        jc.fit("I(b > c) ~ secret_x + offset(z)", data, method="logistic").bse,
        jc.fit("Surv(secret_a, b > c) ~ secret_x + strata(kind)", data).bse,
        jc.fit("b ~ secret_x", lines, long=jc.Long("unit", "line", unlabeled=True), method="logratio").predict(),
        jc.ilr(data[parts]),
    ]
    return data, [result.select_dtypes("number") if isinstance(result, pd.DataFrame) else result for result in results]


def test_every_program_of_a_tour_is_stored_without_data_and_lowers_for_cuda(folder, monkeypatch):
    traced, trace = [], programs.trace
    monkeypatch.setattr(programs, "trace", lambda *call: traced.append(call) or trace(*call))
    data, results = tour()
    stored = b"".join(entry.read_bytes() for entry in folder.iterdir())
    assert b"secret" not in stored and not any(value.tobytes() in stored for value in data.secret_x.to_numpy())

    calls = traced.copy()
    programs._programs.clear()
    for got, want in zip(tour()[1], results, strict=True):
        assert_array_equal(got, want)
    assert len(calls) > 10 and [form.static for form, _ in traced[len(calls) :]] == []

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # for the accelerator's block sizes
    for form, leaves in calls:
        with host.own_settings():
            text = trace(form, leaves)[0].lower(lowering_platforms=("cuda",)).as_text()
        assert "lapack_" not in text and "callback" not in text
