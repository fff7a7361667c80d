"""`jaxcoda demo`: a fit to a bundled table, from start to report."""

import itertools
import tempfile
from pathlib import Path

import jaxcoda as jc
from jaxcoda.cli.console import show, show_table
from jaxcoda.cli.outputs import check_outputs
from jaxcoda.errors import DataError
from jaxcoda.storage.writing import write_files

FORMULA = "vote ~ previous + incumbent"
PARTS = {"vote": ["conservative", "labour", "libdem"], "previous": "previous_*"}
TITLE = "jaxcoda demo: the 1992 UK general election"


def run_demo(report: Path | None) -> None:
    check_outputs({"--report": report}, [])
    from jaxcoda.report import render

    fit = jc.fit(FORMULA, jc.datasets.load("uk_1992"), parts=PARTS)
    show("Three parties' shares of the vote in 521 constituencies at the 1992 UK general election.\n")
    show(f"{fit.summary()}\n\nAverage elasticities of each party's share to the shares at the previous election")
    show_table(fit.elasticities("previous"))
    page = render(fit, title=TITLE, source="uk_1992, from Katz and King (1999)").encode()
    report = report or _free_place()
    write_files({report: page})
    show(f"\nThe report, with plots, is in {report.absolute()}")
    show("For your own table: jaxcoda fit FILE 'a + b + c ~ x' --report report.html")


def _free_place() -> Path:
    """A name in this folder that is free or holds an earlier demo; in a temporary folder, if this one is read-only."""
    names = (Path(f"jaxcoda-demo{f'-{i}' if i > 1 else ''}.html") for i in itertools.count(1))
    try:
        path = next(path for path in names if not path.is_symlink() and (not path.exists() or _is_demo(path)))
        check_outputs({"--report": path}, [])
    except (DataError, OSError):
        return Path(tempfile.mkdtemp(prefix="jaxcoda-")) / "jaxcoda-demo.html"
    return path


def _is_demo(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f"<title>{TITLE}</title>".encode() in file.read(1000)
