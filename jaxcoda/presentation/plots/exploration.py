"""Pictures of compositions before any model: the biplot, the variation matrix, a ternary diagram and the zeros."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib import colors, patheffects
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from jaxcoda.design.frames import as_names, is_number, missing_rows, number_levels
from jaxcoda.errors import DataError, listing, unknown
from jaxcoda.presentation.plots.images import MOST_TICKS, image
from jaxcoda.presentation.plots.style import (
    FAINT,
    GRAY,
    INK,
    SEQUENTIAL,
    Figure,
    legend,
    new_figure,
    palette,
    plain,
    quiet,
    room,
)
from jaxcoda.presentation.plots.ternary import name_corners
from jaxcoda.transforms.geometry import Compositions, Geometry

MOST_RAYS, MOST_LEVELS, MOST_PATTERNS, MOST_PARTS = 30, 8, 20, 40
_RAY, _DOT, _BLANK = "#a32f00", "#0072b2", "#bbbbbb"


@dataclass(frozen=True, eq=False)
class ExplorationPlots:
    """Pictures of an `Exploration`. Each returns a matplotlib `Figure`. `color` names any column of the data."""

    _rows: Compositions
    _geometry: Geometry

    def biplot(self, color: str | None = None) -> Figure:
        """The covariance biplot of the first two components: a dot for each row, and a ray for each part.

        The distance between two rays' tips approximates the standard deviation of those parts' log-ratio. Of more
        than 30 parts, the longest rays are drawn, and the others are crosses at their tips.
        """
        geometry = self._geometry
        explained = geometry.explained.to_numpy()[:2]
        if len(explained) < 2 or explained[1] < np.finfo(float).eps:
            raise DataError("A biplot needs two components, and these rows vary along only one.")
        deviations = np.sqrt(explained * geometry.total_variance)
        points, rays = geometry.scores.to_numpy()[:, :2] / deviations, geometry.loadings.to_numpy()[:, :2] * deviations
        stretch = np.ptp(points, axis=0).max() / np.ptp(rays, axis=0).max()
        tips, longest = stretch * rays, np.argsort(-np.hypot(*rays.T))
        figure = new_figure(
            7.2 + 1.3 * (color is not None), 7.2, f"Biplot: {explained.sum():.0%} of the total variance"
        )
        ax = figure.add_subplot(aspect="equal")
        self._dots(figure, ax, points, color)
        drawn = Bbox(np.quantile(np.vstack([points, tips]), [0, 1], axis=0))
        view = drawn.padded(*(0.59 * max(drawn.size) - np.divide(drawn.size, 2)))  # square, with room for names
        ax.set(xlim=view.intervalx, ylim=view.intervaly)
        for axis, rule, name, share in zip(
            (ax.xaxis, ax.yaxis), (ax.axvline, ax.axhline), "12", explained, strict=True
        ):
            rule(0, color=FAINT, linewidth=0.8, zorder=0)
            axis.set_label_text(f"PC{name} ({share:.0%}), in standard deviations", fontsize=9)
            axis.set_tick_params(labelsize=9)
        top = ax.secondary_xaxis("top", (lambda x: np.divide(x, stretch), lambda x: np.multiply(x, stretch)))
        top.tick_params(labelsize=9, colors=_RAY)
        note = f" (the {MOST_RAYS} longest of {len(rays):,}; a cross for each other part)" * (len(rays) > MOST_RAYS)
        top.set_xlabel(f"Rays, in log-ratio units{note}", fontsize=9, color=_RAY)
        short = tips[longest[MOST_RAYS:]]
        ax.scatter(short[:, 0], short[:, 1], marker="+", s=12, color=_RAY, linewidths=0.5, alpha=0.6)
        _rays(ax, tips[longest[:MOST_RAYS]], geometry.loadings.index[longest[:MOST_RAYS]], view)
        return figure

    def variation(self) -> Figure:
        """The variation matrix. A bright block is a group of parts that keep nearly the same ratios."""
        table = self._geometry.variation
        cells, names = np.where(np.eye(len(table)), np.nan, table), list(table.index)
        title = "Variation matrix" + f" of {len(names):,} parts, some of them named" * (len(names) > MOST_TICKS)
        figure, _ = image(cells, names, names, title, "variance of the log-ratio", sizes=True)
        figure.set_size_inches(np.minimum(figure.get_size_inches(), (11.5, 10.5)))
        return figure

    def ternary(self, parts: Sequence[str] | None = None, color: str | None = None, centered: bool = False) -> Figure:
        """Three parts, closed to 1; by default the pair with the largest variation, and the part farthest from both.

        `centered` divides each part by its center first, which spreads out rows that crowd into a corner.
        """
        known, variation = self._rows.parts, self._geometry.variation
        if parts is None and len(known) > 3:
            pair = [first := variation.max().idxmax(), variation[first].idxmax()]
            parts = [*pair, variation[pair].drop(pair).min(axis=1).idxmax()]
        corners = list(known) if parts is None else as_names(parts, "`parts`")
        for part in corners:
            if part not in known:
                raise unknown("part", part, known)
        if not len(set(corners)) == len(corners) == 3:
            raise DataError(f"A ternary diagram needs three different parts, not: {listing(corners)}.")
        amounts = self._rows.amounts[known.get_indexer(corners)].T
        amounts = amounts / self._geometry.center[corners].to_numpy() if centered else amounts
        title = f"3 of {len(known):,} parts" if len(known) > 3 else "The three parts"
        figure = new_figure(7.2, 5.6, layout="none")
        ax = figure.add_axes((0.1 + 0.09 * (color is None), 0.14, 0.62, 0.7), projection="ternary")
        self._dots(figure, ax, amounts / amounts.sum(axis=1, keepdims=True), color)
        name_corners(ax, corners)
        ax.set_title(title + ", each divided by its center" * centered, fontsize=11, pad=34)
        return figure

    def zeros(self) -> Figure:
        """The commonest patterns of zeros, among the parts that have the most, with each part's share of zeros."""
        shares, patterns = pd.Series(self._rows.zero.mean(axis=1), self._rows.parts), self._rows.zero_patterns
        some = shares[shares > 0] if shares.any() else shares
        shown, common = some.nlargest(MOST_PARTS), patterns.head(MOST_PATTERNS)
        title = f"Zeros, in {len(shown)} of the {len(some):,} parts that have any" if shares.any() else "No zeros"
        height = 0.22 * len(common) + 0.3
        figure = new_figure(max(0.22 * len(shown), 3) + 2.6, height + room(list(shown.index)) + 2.2, title)
        grid = figure.add_gridspec(2, 1, height_ratios=(1.2, height))
        bars = quiet(figure.add_subplot(grid[0]))
        ax = quiet(figure.add_subplot(grid[1], sharex=bars))
        bars.bar(range(len(shown)), 100 * shown, color=_DOT)
        bars.set_ylim(bottom=0)
        bars.set_ylabel("% of rows", fontsize=9)
        bars.tick_params(labelbottom=False)
        cells = np.array([shown.index.isin(own) for own in common["parts"]])
        edges = [np.arange(size + 1) - 0.5 for size in cells.shape[::-1]]
        ax.pcolormesh(*edges, cells, cmap=colors.ListedColormap([FAINT, _DOT]), vmin=0, vmax=1, edgecolors="white")
        ax.set_xticks(range(len(shown)), map(plain, shown.index), rotation=90)
        ax.set_yticks(range(len(common)), [f"{count:,} row{'s' * (count > 1)}" for count in common["rows"]])
        ax.invert_yaxis()
        ax.set_xlabel(
            f"{len(common)} of {len(patterns):,} patterns, the commonest first. A blue cell is 0.", fontsize=9
        )
        return figure

    def _dots(self, figure: Figure, ax: Axes, points: Float[np.ndarray, "n k"], color: str | None) -> None:
        """Every row, smaller and fainter the more there are, and shuffled so that no group hides another."""
        n = len(points)
        order = np.random.default_rng(0).permutation(n)
        size, alpha = np.clip(350 / n**0.5, 1.5, 26), np.clip(15 / n**0.5, 0.2, 0.85)
        paint = _DOT if color is None else _shades(figure, ax, self._rows.column(color))[order]
        ax.scatter(*points[order].T, alpha=alpha, linewidths=0, rasterized=n > 200, color=paint, sizes=[size])


def _shades(figure: Figure, ax: Axes, column: pd.Series) -> Float[np.ndarray, "n 4"]:
    """Each row's color, with its key drawn beside the axes. Blanks, and all but the commonest levels, are gray."""
    present, shades = ~missing_rows(column.to_frame()), np.tile(colors.to_rgba(_BLANK), (len(column), 1))
    codes, levels = number_levels(column[present])
    if is_number(column) and len(levels) > 2:
        values = column[present].to_numpy(float)
        low, high = np.quantile(values[np.isfinite(values)], [0.02, 0.98])  # so that a few rows do not take the scale
        scale = ScalarMappable(colors.Normalize(*((low, high) if low < high else (None, None))), SEQUENTIAL)
        shades[present] = scale.to_rgba(values)
        bar = figure.colorbar(scale, cax=ax.inset_axes((1.08, 0.2, 0.03, 0.6)), extend="both")
        bar.set_label(plain(column.name, 50), fontsize=9)
        bar.ax.tick_params(labelsize=9)
        return shades
    key = palette(np.sort(np.argsort(-np.bincount(codes), kind="stable")[:MOST_LEVELS]).tolist())
    for code, shade in key.items():
        shades[np.flatnonzero(present)[codes == code]] = colors.to_rgba(shade)
    entries = [(levels[code], shade) for code, shade in key.items()]
    entries += [("other or blank", _BLANK)] * (len(levels) > MOST_LEVELS or not present.all())
    handles = [Line2D([], [], color=shade, marker="o", linestyle="") for _, shade in entries]
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "title_fontsize": 9}
    legend(ax, handles, [level for level, _ in entries], title=plain(column.name, 20), **place)
    return shades


def _rays(ax: Axes, tips: Float[np.ndarray, "k 2"], names: pd.Index, view: Bbox) -> None:
    """Each name takes the nearest free place around its ray's tip, outward if it can, with a dotted line if far."""
    inch = view.width / 6
    taken = [Bbox([tip, tip]).padded(0.025 * inch) for tip in tips]
    halo = [patheffects.withStroke(linewidth=2.5, foreground="white")]
    gaps, turns = np.meshgrid(np.arange(0.04, 1.5, 0.08), np.radians([0, 30, -30, 60, -60, 90, -90, 135, -135, 180]))
    nearest = np.argsort(gaps + 0.05 * np.abs(turns), axis=None, kind="stable")
    for tip, name in zip(tips, names, strict=True):
        label = name if len(name) <= 24 else f"{name[:6]}…{name[-17:]}"
        half = inch * np.array([room([label]) / 2 + 0.02, 0.075])
        for gap, turn in zip(gaps.flat[nearest], turns.flat[nearest], strict=True):
            angle = np.arctan2(tip[1], tip[0]) + turn
            heading = np.array([np.cos(angle), np.sin(angle)])
            spot = tip + heading * (inch * gap + 1 / np.max(np.abs(heading) / half))
            box = Bbox([spot - half, spot + half])
            if view.count_contains(box.corners()) == 4 and not box.count_overlaps(taken):
                break
        taken.append(box)
        ax.plot([0, tip[0]], [0, tip[1]], color=_RAY, linewidth=0.8, marker="o", markersize=3, markevery=[1])
        if gap > 0.1:
            ax.plot(*np.column_stack([tip, tip + heading * inch * gap]), color=GRAY, linewidth=0.7, linestyle=":")
        ax.text(spot[0], spot[1], plain(label), ha="center", va="center", fontsize=9, color=INK, path_effects=halo)
