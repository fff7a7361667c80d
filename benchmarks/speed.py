"""jaxcoda beside its peers, in turn, on the same data and cores.

    python benchmarks/speed.py [--data FOLDER] [--write]

FOLDER holds gemas.csv, cars.csv and fish.csv; work on a missing table is skipped, as is a missing peer.
"""

import argparse
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import lasso
import numpy as np
import pandas as pd
import peers
import tables
from common import ROOT, duration, machine, markdown, publish, simulate, timed
from matplotlib.figure import Figure
from peers import Run

import jaxcoda as jc

WRONG = 1e-4
"""A peer whose objective exceeds ours by more than this fraction has not found the optimum."""


class Work(NamedTuple):
    name: str
    first: float
    seconds: float
    objective: float | None
    peers: dict[str, Run | None]

    def right(self, run: Run) -> bool:
        return self.objective is None or run.objective <= self.objective + WRONG * abs(self.objective)

    @property
    def fastest(self) -> tuple[str, Run] | None:
        """The fastest peer among those that found the optimum; if none did, among all."""
        ran = [(name, run) for name, run in self.peers.items() if run is not None]
        return min(ran, key=lambda item: (not self.right(item[1]), item[1].seconds), default=None)


def ours(call: Callable[[], Any]) -> tuple[float, float, float | None]:
    jax.clear_caches()
    result, first, seconds = timed(call)
    if result.failed:
        raise RuntimeError(f"{result.failed} fits failed.")
    return first, seconds, float(np.sum(result.objective)) if isinstance(result, jc.BatchFit) else None


def single(name: str, y: np.ndarray, x: np.ndarray, method: str = "kl") -> Work:
    timing = ours(lambda: jc.fit_batch(y, x, method))
    return Work(name, *timing, {peer: run(y[None], x[None]) for peer, run in peers.for_method(method).items()})


def loop(y: np.ndarray, x: np.ndarray) -> dict[str, Run | None]:
    """A loop over the peer that is fastest on the first twenty sets."""
    trial = {name: run(y[:20], x[:20]) for name, run in peers.for_method("kl").items()}
    best = Work("", 0, 0, jc.fit_batch(y[:20], x[:20]).objective.sum(), trial).fastest
    return {} if best is None else {best[0]: peers.for_method("kl")[best[0]](y, x)}


def resamples(name: str, y: np.ndarray, x: np.ndarray) -> Iterator[Work]:
    rows = np.random.default_rng(0).integers(len(y), size=(2000, len(y)))
    counts, looped = np.array([np.bincount(drawn, minlength=len(y)) for drawn in rows]), loop(y[rows], x[rows])
    data = pd.concat([pd.DataFrame(y).add_prefix("y"), pd.DataFrame(x).add_prefix("x")], axis=1)
    timing = ours(lambda: jc.fit("y ~ .", data, parts={"y": "y*"}).bootstrap(2000, kind="resample"))
    yield Work(f"2,000 bootstrap fits of {name}", *timing, looped)
    first, seconds, _ = ours(lambda: jc.fit_batch(y, x, weights=counts))
    total = jc.fit_batch(y, x, weights=counts).objective @ (len(y) / np.count_nonzero(counts, axis=1))
    yield Work(f"The peer's resamples of {name}, by fit_batch", first, seconds, total, looped)


def all_work(folder: Path | None) -> Iterator[Work]:
    real = {name: tables.arrays(name, folder) for name in ("gemas", "cars", "fish", "arctic_lake")}
    for name in (name for name, table in real.items() if table is None):
        print(f"{name}: skipped, no such table")
    for method in ("kl", "js", "hellinger", "chi2", "zadr", "tv") if real["gemas"] else ():
        yield single(f"{method} on gemas", *real["gemas"], method)
    yield single("kl at n = 200,000, p = 20, D = 10", *simulate(200_000, 20, 10))
    yield from (single(f"dirichlet on {name}", *real[name], "dirichlet") for name in ("cars", "fish") if real[name])
    for name in (name for name in ("arctic_lake", "cars") if real[name]):
        yield from resamples(name, *real[name])
    y, x = (a.reshape(500, 1000, -1) for a in simulate(500_000, 3, 7))
    yield Work("500 kl fits, n = 1,000, p = 3, D = 7", *ours(lambda: jc.fit_batch(y, x)), loop(y, x))
    for record in lasso.compare():
        own, peer = record["ours"], record["glmnet"]
        run = None if "skipped" in peer else Run(peer["seconds"], sum(peer["objectives"]), peer["version"])
        reached = sum(own["objectives"][: len(peer.get("objectives", own["objectives"]))])
        name = f"10-fold {'grouped ' * record['grouped']}lasso, n = 1,000, p = 200, D = 10"
        yield Work(name, own["first_seconds"], own["seconds"], reached, {"cv.glmnet": run})


def table(works: list[Work]) -> str:
    rows = []
    for work in works:
        own = [
            work.name,
            duration(work.first),
            duration(work.seconds),
            "" if work.objective is None else f"{work.objective:.9g}",
        ]
        for name, run in work.peers.items():
            theirs = ["skipped", "", ""]
            if run is not None:
                ratio = f"{run.seconds / work.seconds:,.{int(run.seconds < 20 * work.seconds)}f}x"
                objective = (
                    "" if work.objective is None else f"{run.objective:.9g}{'' if work.right(run) else ' (wrong)'}"
                )
                theirs = [duration(run.seconds), objective, f"**{ratio}**" if name == work.fastest[0] else ratio]
            rows.append([*own, name, *theirs])
            own = [""] * 4
    columns = ["Work", "First call", "Repeat", "Objective", "Peer", "Its time", "Its objective", "Ratio"]
    versions = {
        name.split()[0].removeprefix("cv."): run.version for work in works for name, run in work.peers.items() if run
    }
    return (
        f"{markdown(pd.DataFrame(rows, columns=columns))}\n\nMeasured on {machine()}; "
        f"{', '.join(map(' '.join, versions.items()))}."
    )


def chart(works: list[Work]) -> Figure:
    works = [work for work in reversed(works) if work.fastest and not work.name.startswith("The peer's")]
    figure = Figure(figsize=(9, 1.2 + 0.38 * len(works)), layout="constrained")
    axes, places = figure.add_subplot(xscale="log"), np.arange(len(works))
    repeat, first = np.array([(w.fastest[1].seconds / w.seconds, w.fastest[1].seconds / w.first) for w in works]).T
    axes.barh(places, repeat - 1, 0.6, left=1, color="#0072B2", label="repeat call")
    axes.plot(first, places, "D", color="#E69F00", label="first call, compiling included")
    for place, ratio, work in zip(places, repeat, works, strict=True):
        axes.annotate(
            f" {ratio:,.{int(ratio < 20)}f}x {work.fastest[0]}", (max(ratio, 1), place), va="center", fontsize=8
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(places, [textwrap.fill(work.name, 34) for work in works], fontsize=8)
    axes.set(xlabel="the fastest peer's time / ours", xlim=(None, 30 * repeat.max()))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md and its chart")
    options, works = parser.parse_args(), []
    for work in all_work(options.data):
        works.append(work)
        print(work, flush=True)
    publish("performance.md", "peers", table(works), options.write)
    if options.write:
        chart(works).savefig(ROOT / "docs" / "images" / "performance.png", dpi=110)


if __name__ == "__main__":
    main()
