"""Compiling is the cost of a small fit, so it is counted in fresh processes."""

import json
import os
import subprocess
import sys

import pytest
from threadpoolctl import threadpool_info

import jaxcoda as jc

SCRIPT = """
import json, sys
import jax
import jaxcoda as jc

count, counts = [0], {}
def listen(event, duration, **_):
    count[0] += event == "/jax/core/compile/backend_compile_duration"
jax.monitoring.register_event_duration_secs_listener(listen)

def analyze(data):
    fit = jc.fit("sand + silt + clay ~ log(depth)", data)
    return str(fit.summary()), fit.elasticities("depth").to_json(double_precision=15), fit.predict(data[:3]).to_json()

lake = jc.datasets.load("arctic_lake")
jc.fit
counts["import"] = [count[0], len(jax.live_arrays())]
counts["results"] = analyze(lake)
counts["first"] = count[0]
analyze(lake[:33])
counts["subset"] = count[0] - counts["first"]
print(json.dumps(counts | {"x64": jax.config.jax_enable_x64, "modules": list(sys.modules)}))
"""


def run(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX")}
    environment |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, env=environment)
    assert not done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def first(folder):
    return run("-c", SCRIPT, JAXCODA_CACHE_DIR=folder)


def test_a_typical_analysis_compiles_few_programs_and_a_refit_none(first):
    assert first["import"] == [0, 0] and not first["x64"]
    assert 1 <= first["first"] <= 6 and first["subset"] == 0


def test_a_fit_imports_only_what_it_needs(first):
    needless = {"matplotlib", "scipy.stats", "scipy.optimize", "tqdm", "jinja2", "openpyxl", "typer", "sklearn"}
    assert needless.isdisjoint(first["modules"])


def test_a_later_process_compiles_nothing_and_gets_the_same_numbers(first, folder):
    later = run("-c", SCRIPT, JAXCODA_CACHE_DIR=folder)
    assert later["first"] == 0 and later["results"] == first["results"]


def test_the_command_line_uses_the_same_programs(first, folder, tmp_path, lake):
    lake.to_csv(table := tmp_path / "lake.csv", index=False)
    entries = list(folder.glob("*/*"))
    for entry in entries:
        os.utime(entry, (0, 0))
    run("-m", "jaxcoda", "fit", table, "sand + silt + clay ~ log(depth)", "--json", JAXCODA_CACHE_DIR=folder)
    assert any(entry.stat().st_mtime for entry in entries)


def test_a_program_from_jaxs_own_cache_is_not_stored_without_its_code(tmp_path):
    script = "import jaxcoda as jc; print(jc.clr([[1.0, 2.0, 4.0]]).tolist())"
    theirs = {"JAX_COMPILATION_CACHE_DIR": tmp_path / "jax", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    theirs["TF_CPP_MIN_LOG_LEVEL"] = 3  # JAX's own loading is not silent on every processor
    results = [run("-c", script, JAXCODA_CACHE_DIR=tmp_path / name, **theirs) for name in "abb"]
    assert results[0] == results[1] == results[2]
    assert list(tmp_path.glob("a/*/*")) and not list(tmp_path.glob("b/*/*"))


def test_a_fit_restores_the_blas_threads(lake):
    fit, before = jc.fit, threadpool_info()
    fit("sand + silt + clay ~ log(depth)", lake)
    assert threadpool_info() == before
