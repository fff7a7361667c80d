"""The report of a first look at some compositions."""

from collections.abc import Sequence

from jaxcoda.api.exploration import Exploration
from jaxcoda.presentation.exploration import COMPONENTS, OUTLIERS, PAIRS, PARTS, PATTERNS
from jaxcoda.report.blocks import OPEN_ROWS, Piece, Section, bullets, facts, page, paragraph, picture, table

_VARIATION = (
    "The variance of the log-ratio of each pair of parts, in an order that puts similar parts together. "
    "A bright block is a group that keeps nearly the same ratios."
)
_BIPLOT = (
    "Biplot of the centered log-ratios (clr). Read the gaps between the rays' tips, not single rays: two tips lie "
    "close where the parts keep nearly the same ratio, as far as two components show. A row that lies toward a tip is "
    "relatively rich in that part."
)
_OUTLIERS = (
    "The distance is measured from a center and a covariance that outliers do not move. Many outliers suggest several "
    "populations or heavy tails, and need not be errors. Each is listed with the parts in which it stands highest and "
    "lowest among the rows."
)


def render_exploration(
    look: Exploration,
    *,
    title: str | None = None,
    source: str | None = None,
    notes: Sequence[str] = (),
    color: str | None = None,
) -> str:
    """The report of `explore` as HTML. It runs no script and loads nothing.

    Args:
        look: What `explore` returned.
        title: The heading.
        source: Where the data came from.
        notes: Remarks on the data.
        color: A column of the data that colors the rows.
    """
    if color is not None:
        look._rows.column(color)  # or a wrong name would only leave the plots out
    summary, plot, D = look.summary(), look.plot, len(look.center)

    def listed(name: str) -> list[Piece]:
        """The start of a table, and then the whole if that is longer."""
        whole, start = summary.tables[name], summary.tables[name].head(OPEN_ROWS if name == PARTS else 10)
        return [table(start, name), *[table(whole, "The longer list", fold=True)] * (len(whole) > len(start))]

    remarks = list(dict.fromkeys([*notes, *summary.notes]))
    ternary = picture(lambda: plot.ternary(color=color, centered=D > 3), "The rows in a ternary diagram.")
    sections = [
        Section("Data", [facts(summary.facts), *[bullets(remarks)] * bool(remarks), *listed(PARTS)]),
        Section("Variation", [picture(plot.variation, _VARIATION), *listed(PAIRS), *[ternary] * (D > 2)]),
        Section("Components", [picture(lambda: plot.biplot(color), _BIPLOT), *listed(COMPONENTS)]),
    ]
    if OUTLIERS in summary.tables:
        sections.append(Section("Outliers", [paragraph(_OUTLIERS), *listed(OUTLIERS)]))
    if PATTERNS in summary.tables:
        sections.append(Section("Zeros", [picture(plot.zeros, "The zeros as recorded."), *listed(PATTERNS)]))
    return page(title or f"A first look at {D:,} parts", source or "", sections)
