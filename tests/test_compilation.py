"""Compiling is the cost of a small fit, so it is counted in a fresh process."""

import json
import subprocess
import sys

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
    str(fit.summary()), fit.elasticities("depth"), fit.predict(data[:3])

lake = jc.datasets.load("arctic_lake")
jc.fit
counts["import"] = [count[0], len(jax.live_arrays())]
analyze(lake)
counts["first"] = count[0]
analyze(lake[:33])
counts["subset"] = count[0] - counts["first"]
print(json.dumps(counts | {"x64": jax.config.jax_enable_x64, "matplotlib": "matplotlib" in sys.modules}))
"""


def test_a_typical_analysis_compiles_few_programs_and_a_refit_none():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    counts = json.loads(done.stdout)
    assert counts["import"] == [0, 0] and not counts["x64"] and not counts["matplotlib"]
    assert 1 <= counts["first"] <= 6, counts
    assert counts["subset"] == 0


def test_a_fit_restores_the_blas_threads(lake):
    fit, before = jc.fit, threadpool_info()
    fit("sand + silt + clay ~ log(depth)", lake)
    assert threadpool_info() == before
