"""A table of models as text, LaTeX, HTML and Markdown. In each of them, labels stay text."""

import html
import re
from collections.abc import Callable
from dataclasses import dataclass

from jaxcoda.presentation.layout import NO_MATH, pad_decimals

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*-`'"}  # or they would extend the \\ before them, or form ligatures
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
Lines = list[list[str]]


@dataclass(frozen=True, repr=False)
class ModelTable:
    """Models side by side. It prints as text, and renders in a notebook.

    Attributes:
        header: The lines above the coefficients. Every line has the same number of cells.
        body: The coefficients, each over any standard error.
        footer: The facts about each model.
        stubs: How many cells at the start of each line are labels.
        note: What the parentheses and stars mean.
    """

    header: Lines
    body: Lines
    footer: Lines
    stubs: int
    note: str

    def __repr__(self) -> str:
        header, body, footer = self._cells(str, str)
        columns = [list(column) for column in zip(*body, strict=True)]
        columns[self.stubs :] = map(pad_decimals, columns[self.stubs :])
        blocks = [header, [list(line) for line in zip(*columns, strict=True)], footer]
        widths = [max(map(len, column)) for column in zip(*header, *blocks[1], *footer, strict=True)]
        rule, lines = "-" * (sum(widths) + 2 * len(widths) - 2), []
        for block in filter(None, blocks):
            for line in block:
                cells = (f"{cell:{'<' if j < self.stubs else '^'}{widths[j]}}" for j, cell in enumerate(line))
                lines.append("  ".join(cells).rstrip())
            lines.append(rule)
        return "\n".join([*lines, self.note]).rstrip()

    def to_latex(self) -> str:
        """A `tabular`, which needs the package booktabs."""
        blocks = (
            "".join(" & ".join(line) + " \\\\\n" for line in block) for block in self._cells(_latex, _latex_number)
        )
        lines, width = "\\midrule\n".join(blocks), len(self.header[0])
        note = f"\\multicolumn{{{width}}}{{l}}{{\\footnotesize {_latex(self.note)}}}\n" if self.note else ""
        layout = "l" * self.stubs + r"@{\qquad}c" * (width - self.stubs) + r"@{\qquad}"
        return f"\\begin{{tabular}}{{{layout}}}\n\\toprule\n{lines}\\bottomrule\n{note}\\end{{tabular}}\n"

    def to_html(self) -> str:
        """A `table` element."""
        pieces, blocks = [], self._cells(html.escape, lambda number: number.replace("-", "&minus;"))
        for group, tag, block in zip(("thead", "tbody", "tbody"), ("th", "td", "td"), blocks, strict=True):
            opening = [f'<{tag} style="text-align: {side}; padding: .1em .7em">' for side in ("left", "center")]
            lines = ("".join(f"{opening[j >= self.stubs]}{c}</{tag}>" for j, c in enumerate(line)) for line in block)
            rows = "".join(f"<tr>{line}</tr>\n" for line in lines)
            pieces.append(f'<{group} style="border-bottom: 1px solid">\n{rows}</{group}>\n')
        note = f'<caption style="caption-side: bottom; text-align: left">{html.escape(self.note)}</caption>'
        return f'<table class="{NO_MATH}" style="border-collapse: collapse">\n{note}\n{"".join(pieces)}</table>\n'

    def to_markdown(self) -> str:
        """A pipe table."""
        (first, *header), body, footer = self._cells(_markdown, _markdown)
        rule = [":--" if j < self.stubs else ":-:" for j in range(len(first))]
        lines = "".join(f"| {' | '.join(line)} |\n" for line in (first, rule, *header, *body, *footer))
        return f"{lines}\n{_markdown(self.note)}".rstrip() + "\n"

    def _repr_html_(self) -> str:
        return self.to_html()

    def _cells(self, label: Callable[[str], str], number: Callable[[str], str]) -> list[Lines]:
        """The header, the body and the footer, with each label on one line."""

        def convert(line: list[str], labels: int) -> list[str]:
            plain = (re.sub(r"[\x00-\x1f\x7f]+", " ", cell) for cell in line[:labels])
            return [*map(label, plain), *map(number, line[labels:])]

        blocks = (self.header, self.body, self.footer)
        return [[convert(line, self.stubs if own is self.body else len(line)) for line in own] for own in blocks]


def _latex(text: str) -> str:
    return text.translate(_LATEX)


def _latex_number(text: str) -> str:
    """Signs and stars take no room, so that the digits of a centered column line up."""
    text = text.replace("inf", r"$\infty$").replace("-", r"\llap{$-$}")
    return re.sub(r"\*+", r"\\rlap{$^{\g<0>}$}", text)


def _markdown(text: str) -> str:
    """Dialects differ in which signs a backslash escapes, so the others become character references."""
    return re.sub(r"[\\`*_\[\]]", r"\\\g<0>", re.sub(r"[&<>|$~^@]", lambda sign: f"&#{ord(sign[0])};", text))
