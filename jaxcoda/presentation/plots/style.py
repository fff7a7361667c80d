"""What every picture shares: one color for each part, labels that stay text, and figures that need no pyplot."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colors, figure, ticker

INK, GRAY, FAINT = "#222222", "#777777", "#e8e8e8"
DIVERGING, SEQUENTIAL = "RdBu_r", "viridis"

_RESPONSE = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#555555", "#b5a900")
"""Okabe and Ito's colors, with the black and the yellow toned to show as lines and as bands."""
_COVARIATE = ("#332288", "#cc6677", "#44aa99", "#999933", "#aa4499", "#88ccee", "#117733", "#882255")
"""From Paul Tol's muted set."""
_DASHES = ("-", "--", ":")


class Figure(figure.Figure):
    """A figure that a notebook shows even where pyplot was never imported."""

    def show(self, warn: bool = True) -> None:
        """Hand the figure to pyplot, and show it as `pyplot.show()` does. A script waits until its window closes."""
        from matplotlib import pyplot

        pyplot.figure(self)
        pyplot.show()

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def palette(parts: Sequence[Any], covariate: bool = False) -> dict[Any, str]:
    """A color for each part, by position. A covariate's parts have a set of their own.

    The first eight are told apart under the common kinds of color blindness. Further parts take darker and then
    lighter shades of them, so lines also differ by `dashes`.

    >>> palette(["sand", "silt"])
    {'sand': '#0072b2', 'silt': '#d55e00'}
    """
    base = np.array([colors.to_rgb(color) for color in (_COVARIATE if covariate else _RESPONSE)])
    shades = np.vstack([base, 0.6 * base, 0.6 * base + 0.4])
    return {part: colors.to_hex(shades[j % len(shades)]) for j, part in enumerate(parts)}


def dashes(parts: Sequence[Any]) -> dict[Any, str]:
    """A line style for each part, which differs between shades of one color."""
    return {part: _DASHES[j // len(_RESPONSE) % len(_DASHES)] for j, part in enumerate(parts)}


def plain(label: Any, width: int | None = None) -> str:
    r"""A label that matplotlib draws as typed, never as mathematics; wrapped to `width` characters if given.

    >>> print(plain("$x^{"))
    \$x^{
    """
    lines = str(label).split("\n")
    if width is not None:
        lines = [line if len(line) <= width else textwrap.fill(line, width, break_on_hyphens=False) for line in lines]
    return "\n".join(lines).replace("$", r"\$")


def legend(owner: Any, handles: Sequence[Any], labels: Sequence[Any], **options: Any) -> Any:
    """A legend on a figure or axes, whose labels appear as typed: matplotlib can drop those that begin with `_`."""
    box = owner.legend(list(handles), ["part"] * len(handles), frameon=False, fontsize=9, **options)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set_text(plain(label))
    return box


def new_figure(width: float, height: float, title: str | None = None, layout: Any = "constrained") -> Figure:
    """An empty figure, with its size in inches."""
    made = Figure(figsize=(width, height), layout=layout)
    if title:
        made.suptitle(plain(title, int(width * 10)), fontsize=11)
    return made


def room(labels: Sequence[Any]) -> float:
    """About how many inches the longest of some labels takes."""
    return 0.085 * max((len(str(label)) for label in labels), default=0)


def grid_shape(count: int) -> tuple[int, int]:
    """The rows and columns for that many panels."""
    rows = math.ceil(count / (4 if count <= 12 else 6))
    return rows, math.ceil(count / rows)


def log_axis(ax: Any, low: float, high: float) -> None:
    """Make the horizontal axis logarithmic, with a few plain numbers however wide or narrow its range."""
    decades = np.log10(high / low)
    ax.set_xscale("log")
    multiples = (1, 2, 5) if decades < 2 else (1, 3) if decades < 3.5 else (1,)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(5) if decades < 1 else ticker.LogLocator(subs=multiples, numticks=8))
    ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.7g}"))
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def quiet(ax: Any) -> Any:
    """The axes, with a light frame and small ticks."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=9)
    return ax
