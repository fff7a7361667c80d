"""jaxcoda beside its peers, in turn, on the same data and cores; then large work that has no peer.

    python benchmarks/speed.py [ROW ...] [--data FOLDER] [--peers NAME ...] [--list] [--write]

A ROW is a name from --list, or a pattern such as 'lasso-*'. Each row gives three times: its first call ever, which
compiles; its first call in a later process, which loads the programs kept; and a repeat. FOLDER holds gemas.csv,
fish.csv, kola.csv and orange_juice.csv.gz. Work on a missing table is skipped, as is a missing peer. R is found in
$RSCRIPT, which may list several as PATH does, or on PATH. A row that fails prints its error; the others go on, and the
exit status is 1.
"""

import argparse
import fnmatch
import sys
import textwrap
import time
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from common import ROOT, duration, empty_store, explain, in_new_process, machine, markdown, peak, publish, timed
from jobs import Job
from peers import PACKAGES, Run
from rows import ALONE, BESIDE_PEERS, ROWS

WRONG = 1e-4
"""Of two objectives, one that exceeds the other by more than this fraction is not the optimum."""

OWN_COLUMNS = ["Work", "Call", "First ever", "First in a later process", "Repeat"]


class Timing(NamedTuple):
    first: float
    later: float
    seconds: float
    objective: float | None
    megabytes: float
    remark: str


class Work(NamedTuple):
    name: str
    ours: Timing | None
    peers: dict[str, Run | None]
    errors: list[str]

    def excess(self, run: Run) -> float:
        """By what fraction the peer's objective exceeds ours."""
        if self.ours is None or self.ours.objective is None:
            return 0.0
        return (run.objective - self.ours.objective) / abs(self.ours.objective)

    def right(self, run: Run) -> bool:
        return self.excess(run) <= WRONG

    @property
    def fastest(self) -> tuple[str, Run] | None:
        """The fastest peer among those that found the optimum; if none did, among all."""
        ran = [(name, run) for name, run in self.peers.items() if run is not None]
        return min(ran, key=lambda item: (not self.right(item[1]), item[1].seconds), default=None)


def prepare(name: str, folder: Path | None) -> Job:
    warnings.simplefilter("ignore", UserWarning)
    jax.devices()  # starting the backend belongs to the imports
    return ROWS[name].prepare(folder)


def first_ever(name: str, folder: Path | None) -> tuple[float, float]:
    """The seconds of our call, and the peak memory."""
    job, start = prepare(name, folder), time.perf_counter()
    job.call()
    return time.perf_counter() - start, peak()


def measure(name: str, folder: Path | None, chosen: list[str] | None, first: float, megabytes: float) -> Work:
    """Time our call in a later process, then each chosen peer. A failure on one side leaves the other's time."""
    job, ours, runs, errors = prepare(name, folder), None, {}, []
    try:
        result, later, seconds = timed(job.call)
        objective = float(job.objective(result)) if job.objective else None
        ours = Timing(first, later, seconds, objective, megabytes, job.remark(result) if job.remark else "")
    except Exception as error:
        traceback.print_exc(limit=-3)
        errors.append(explain(error))
    for peer in (peer for peer in job.peers if chosen is None or peer in chosen):
        try:
            runs[peer] = job.peers[peer]()
        except Exception as error:
            errors.append(f"{peer}: {explain(error)}")
    work = Work(name, ours, runs, errors)
    errors += [f"{peer} found a lower objective" for peer, run in runs.items() if run and work.excess(run) < -WRONG]
    return work


def times(ratio: float) -> str:
    return f"{ratio:,.{int(ratio < 20) + int(ratio < 1)}f}x"


def progress(work: Work) -> str:
    ours, target, told = work.ours, ROWS[work.name].target, []
    if ours:
        told.append("first {}, later {}, repeat {}, peak {:,.0f} MB".format(*map(duration, ours[:3]), ours.megabytes))
    for name, run in work.peers.items():
        ratio = f" = {times(run.seconds / ours.seconds)}" if run and ours else ""
        told.append(f"{name} {duration(run.seconds)}{ratio}" if run else f"{name} skipped")
    told += [f"target {target}"] * bool(target) + [f"FAILED {error}" for error in work.errors]
    return f"{work.name}: {'; '.join(told)}"


def own_cells(work: Work) -> list[str]:
    row, ours = ROWS[work.name], work.ours
    title = f"{row.title}: {ours.remark}" if ours and ours.remark else row.title
    return [title, f"`{row.call}`", *(map(duration, ours[:3]) if ours else ("failed", "", ""))]


def peers_table(works: list[Work]) -> str:
    rows = []
    for work in works:
        compared = work.ours is not None and work.ours.objective is not None
        own = [*own_cells(work), f"{work.ours.objective:.9g}" if compared else ""]
        for name, run in (work.peers or {"": None}).items():
            theirs = ["skipped", "", ""]
            if run is not None:
                ratio = times(run.seconds / work.ours.seconds) if work.ours else ""
                objective = f"{run.objective:.9g}{'' if work.right(run) else ' (wrong)'}"
                theirs = [
                    duration(run.seconds),
                    objective if compared or work.ours is None else "",
                    f"**{ratio}**" if ratio and name == work.fastest[0] else ratio,
                ]
            rows.append([*own, name, *theirs])
            own = [""] * len(own)
    columns = [*OWN_COLUMNS, "Objective", "Peer", "Its time", "Its objective", "Ratio"]
    versions = {
        PACKAGES.get(name, name.split()[0]): run.version for work in works for name, run in work.peers.items() if run
    }
    return (
        f"{markdown(pd.DataFrame(rows, columns=columns))}\n\nMeasured on {machine()}; "
        f"{', '.join(map(' '.join, versions.items())) or 'no peers'}."
    )


def alone_table(works: list[Work]) -> str:
    rows = [[*own_cells(work), f"{work.ours.megabytes:,.0f} MB" if work.ours else ""] for work in works]
    table = pd.DataFrame(rows, columns=[*OWN_COLUMNS, "The process's peak memory"])
    return f"{markdown(table)}\n\nMeasured on {machine()}."


def readme_table(works: list[Work]) -> str:
    rows = []
    for work in works:
        if ROWS[work.name].headline and work.ours and work.fastest:
            peer, run = work.fastest
            ours = (f"{duration(own)} ({times(run.seconds / own)})" for own in (work.ours.later, work.ours.seconds))
            rows.append([ROWS[work.name].title, f"{peer}, {duration(run.seconds)}", *ours])
    return markdown(pd.DataFrame(rows, columns=["Work", "Peer", *OWN_COLUMNS[-2:]]))


def save_chart(works: list[Work]) -> None:
    from matplotlib.figure import Figure  # here, so that each row's processes do not import it

    works = [work for work in reversed(works) if work.fastest and work.ours]
    figure = Figure(figsize=(9, 1.2 + 0.38 * len(works)), layout="constrained")
    axes, places = figure.add_subplot(xscale="log"), np.arange(len(works))
    first, later, repeat = np.array([work.fastest[1].seconds / np.array(work.ours[:3]) for work in works]).T
    axes.barh(places, repeat - 1, 0.6, left=1, color="#0072B2", label="repeat call")
    axes.plot(later, places, "o", color="#009E73", markeredgecolor="white", label="first in a later process")
    axes.plot(first, places, "D", color="#E69F00", label="first ever")
    for place, ratio, work in zip(places, repeat, works, strict=True):
        axes.annotate(f" {times(ratio)} {work.fastest[0]}", (max(ratio, 1), place), va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(places, [textwrap.fill(ROWS[work.name].title, 44) for work in works], fontsize=8)
    axes.set(xlabel="the fastest peer's time / ours", xlim=(None, 30 * repeat.max()))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs" / "images" / "performance.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    parser.add_argument("--peers", nargs="*", metavar="NAME", help="run only these peers; with no name, none")
    parser.add_argument("--list", action="store_true", help="name the rows")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md, its chart and the README")
    options, works = parser.parse_args(), []
    if options.list:
        print("\n".join(f"{name:<20}{row.title}" for name, row in ROWS.items()))
        return
    if unknown := [pattern for pattern in options.rows if not fnmatch.filter(ROWS, pattern)]:
        parser.error(f"no row matches {', '.join(unknown)}; see --list")
    if options.write and (options.rows or options.peers is not None):
        parser.error("--write replaces whole tables, so it needs every row and peer")
    for name in dict.fromkeys(name for pattern in options.rows or ["*"] for name in fnmatch.filter(ROWS, pattern)):
        try:
            with empty_store():
                first = in_new_process(first_ever, name, options.data)
                works.append(in_new_process(measure, name, options.data, options.peers, *first))
        except FileNotFoundError as error:
            print(f"{name}: skipped. {error}", flush=True)
            continue
        except Exception as error:
            works.append(Work(name, None, {}, [explain(error)]))
        print(progress(works[-1]), flush=True)
    for marker, names, table in [("peers", BESIDE_PEERS, peers_table), ("alone", ALONE, alone_table)]:
        if chosen := [work for work in works if work.name in names]:
            publish("performance.md", marker, table(chosen), options.write)
    if options.write and any(work.fastest and work.ours for work in works):
        publish("../README.md", "speed", readme_table(works))
        save_chart(works)
    if failed := [work.name for work in works if work.errors]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
