"""What a report is made of. Every string in a block is plain text, which the template escapes."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
import matplotlib
import pandas as pd

from jaxcoda import __version__
from jaxcoda.errors import DataError
from jaxcoda.presentation.layout import P_VALUES, cell, p_text, without_blank_columns
from jaxcoda.runtime.threads import FILTERS_LOCK

MAX_ROWS = 2000
"""The most rows of one table."""

OPEN_ROWS = 24
"""A longer table starts folded."""

_SVG: Any = {"svg.fonttype": "none", "svg.hashsalt": "jaxcoda"}
_SVG |= {"figure.autolayout": False, "figure.constrained_layout.use": False}
_NO_GLYPH = "Glyph .* missing from font|Matplotlib currently does not support .* natively"
"""Text stays text, so the browser finds fonts for the scripts that matplotlib's own lacks and warns of."""

_HEADINGS = {"std_error": "std. error", "p_value": "p-value", "conf_low": "95% low", "conf_high": "95% high"}
_HEADINGS |= {"q_value": "q-value", "odds_ratio": "odds ratio", "ratio_low": "95% low", "ratio_high": "95% high"}
_HEADINGS |= {"rate_ratio": "rate ratio", "hazard_ratio": "hazard ratio"}


@dataclass(frozen=True)
class Piece:
    """One piece of a section. `kind` names the part of the template that shows `content`."""

    kind: str
    content: Any
    caption: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Piece]


def paragraph(text: str) -> Piece:
    return Piece("paragraph", text)


def heading(text: str) -> Piece:
    return Piece("heading", text)


def bullets(lines: Sequence[str]) -> Piece:
    return Piece("bullets", list(lines))


def facts(pairs: Mapping[str, str]) -> Piece:
    return Piece("facts", dict(pairs))


def table(frame: pd.DataFrame, caption: str, fold: bool = False) -> Piece:
    """A table without its index and without columns that are empty, as errors are under a penalty."""
    shown = without_blank_columns(frame).head(MAX_ROWS)
    if len(frame) > MAX_ROWS:
        caption += f" (the first {MAX_ROWS:,} of {len(frame):,} rows)"
    content = {
        "headings": [_HEADINGS.get(name, name) for name in shown],
        "numeric": [kind.kind in "iuf" for kind in shown.dtypes],
        "rows": list(zip(*(map(p_text if name in P_VALUES else cell, shown[name]) for name in shown), strict=True)),
        "open": len(shown) <= OPEN_ROWS and not fold,
    }
    return Piece("table", content, caption)


def picture(draw: Callable[[], Any], caption: str) -> Piece:
    """A figure as an embedded SVG image, or the reason why this fit has none."""
    buffer = io.StringIO()
    with matplotlib.rc_context(_SVG):
        try:
            figure = draw()
        except DataError as error:
            return paragraph(f"A plot is left out. {error}")
        for dots in (dots for ax in figure.axes for dots in ax.collections):
            if len(dots.get_offsets()) > 200:
                dots.set_rasterized(True)
        with FILTERS_LOCK, warnings.catch_warnings():
            warnings.filterwarnings("ignore", _NO_GLYPH)
            if layout := figure.get_layout_engine():  # left to savefig, it would draw the figure twice
                layout.execute(figure)
                figure.set_layout_engine(None)
            figure.savefig(buffer, format="svg", dpi=110, metadata={"Date": None})
    svg = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "\ufffd", buffer.getvalue())  # XML has no way to write these
    return Piece("picture", base64.b64encode(svg.encode(errors="replace")).decode(), caption)


def page(title: str, subtitle: str, sections: Sequence[Section]) -> str:
    """The whole report as HTML."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string((resources.files("jaxcoda.report") / "report.html").read_text(encoding="utf-8"))
    return template.render(title=title, subtitle=subtitle, sections=sections, version=__version__)
