"""Start-up, overhead, growth and memory. Each measurement runs in a process of its own. It needs Linux for memory.

python benchmarks/scale.py [--write]
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import formulaic
import jax
import numpy as np
import pandas as pd
from common import duration, empty_store, machine, markdown, peak, publish, simulate, timed

import jaxcoda as jc

LAKE = "sand + silt + clay ~ log(depth)"


def large(n: int, p: int, D: int) -> dict[str, float]:
    jc.fit_batch(*simulate(50, 1, 3))
    bare = peak()
    y, x = simulate(n, p, D)
    result, _, seconds = timed(lambda: jc.fit_batch(y, x))
    if not result.converged:
        raise RuntimeError("The fit failed.")
    return {
        "seconds": seconds,
        "steps": int(result.steps),
        "input": (y.nbytes + x.nbytes) / 1e6,
        "extra": peak() - bare,
    }


def bootstrap(replicates: int) -> dict[str, float]:
    fit = jc.fit(LAKE, jc.datasets.load("arctic_lake"))
    return {"seconds": timed(lambda: fit.bootstrap(replicates))[2], "peak": peak()}


def apart(job: str, *sizes: int) -> dict[str, float]:
    command = [sys.executable, __file__, "--job", job, *map(str, sizes)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def start_up() -> tuple[float, float, float]:
    """Seconds of a process that only imports the dependencies, of the first that fits and prints, and of later ones."""
    fit = f"import jaxcoda as jc; print(jc.fit({LAKE!r}, jc.datasets.load('arctic_lake')).summary())"
    times: dict[str, list[float]] = {"import jax, optax, equinox, pandas, formulaic": [], fit: []}
    for code in list(times) * 4:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], stdout=subprocess.DEVNULL, check=True)
        times[code].append(time.perf_counter() - start)
    imports, (first, *later) = times.values()
    return statistics.median(imports), first, statistics.median(later)


def product_rate() -> float:
    """Float64 operations per second in a large matrix product."""
    with jax.enable_x64(True):
        a, square = jax.device_put(np.random.default_rng(0).random((1500, 1500))), jax.jit(lambda a: a @ a)
        return 2 * 1500**3 / timed(lambda: square(a).block_until_ready())[2]


def measurements() -> list[tuple[str, str]]:
    (imports, first, whole), lake = start_up(), jc.datasets.load("arctic_lake")
    own, theirs = (timed(call)[2] for call in (lambda: jc.fit(LAKE, lake), lambda: formulaic.model_matrix(LAKE, lake)))
    small, big, wide = apart("large", 200_000, 20, 10), apart("large", 2_000_000, 20, 10), apart("large", 5000, 20, 500)
    boots, rate = [apart("bootstrap", replicates) for replicates in (1000, 10_000, 100_000)], product_rate()
    # One Hessian is 45 pairs of parts by 231 pairs of columns; each step also forms logits and a gradient.
    floor = 2 * 200_000 * (45 * 231 + small["steps"] * 2 * 21 * 10) / rate

    def memory(run: dict[str, float]) -> str:
        return (
            f"peak {run['extra']:,.0f} MB above the bare process, {run['extra'] / run['input']:.1f}x the "
            f"{run['input']:,.0f} MB of input"
        )

    return [
        (
            "A fresh process that fits `arctic_lake` and prints the summary",
            f"{duration(first)} the first time, then {duration(whole)}: {whole / imports:.2f}x the "
            f"{duration(imports)} that importing the dependencies takes",
        ),
        (
            "A repeat `jc.fit` of it",
            f"{duration(own)}: {own / theirs:.2f}x formulaic's `model_matrix` ({duration(theirs)})",
        ),
        (
            "KL, 200,000 rows, p = 20, D = 10",
            f"{duration(small['seconds'])} in {small['steps']} steps; {memory(small)}",
        ),
        (
            "Its floor: one Hessian and each step's products",
            f"{duration(floor)} at {rate / 1e9:.0f} GFLOPS; the fit takes {small['seconds'] / floor:.1f}x that",
        ),
        (
            "The same with 2,000,000 rows",
            f"{duration(big['seconds'])}, {big['seconds'] / small['seconds']:.1f}x as long; {memory(big)}",
        ),
        (
            "KL, 5,000 rows, p = 20, D = 500",
            f"{duration(wide['seconds'])} in {wide['steps']} steps; peak {wide['extra']:,.0f} MB above the bare "
            "process",
        ),
        (
            "1,000, 10,000 and 100,000 bootstrap fits of `arctic_lake`",
            "; ".join(f"{duration(run['seconds'])}, peak {run['peak']:,.0f} MB" for run in boots),
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if options.job:
        print(json.dumps({"large": large, "bootstrap": bootstrap}[options.job[0]](*map(int, options.job[1:]))))
        return
    with empty_store():
        table = markdown(pd.DataFrame(measurements(), columns=["Work", "Result"]))
    publish("performance.md", "scale", f"{table}\n\nMeasured on {machine()}.", options.write)


if __name__ == "__main__":
    main()
