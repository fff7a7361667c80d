"""The manual's and the README's code blocks run in order, and so do the examples."""

import contextlib
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

import jaxcoda as jc

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def folder(tmp_path):
    """Not by `monkeypatch`, which turns off the stored programs that these pages share with the other tests."""
    with contextlib.chdir(tmp_path):
        yield


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_prints_the_output_it_shows(page, capsys):
    scope, printed = {"__name__": "manual"}, ""
    for code, shown in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(code, str(page), "exec"), scope)
        output = capsys.readouterr().out
        assert not shown or output.split() == shown.split()
        printed += output
    assert printed


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_an_example_runs(script, capsys):
    with mock.patch.object(sys, "argv", [str(script)]):
        runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed and "Converged: False" not in printed


def test_the_reference_cites_every_public_name_and_no_other():
    cited = re.findall(r"^::: jaxcoda\.(\w+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert set(cited) == {*jc.__all__, "report", "sklearn"}
