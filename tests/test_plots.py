"""The pictures show their tables' numbers, keep labels as text, and leave matplotlib's state alone."""

import itertools

import matplotlib
import numpy as np
import pytest
from matplotlib import _pylab_helpers, colors, mathtext, pyplot
from numpy.testing import assert_allclose
from samples import close, simulated

import jaxcoda as jc
from jaxcoda.presentation.plots import intervals
from jaxcoda.presentation.plots.style import dashes, log_axis, new_figure, palette

Y, X = ["$x^{$", "_under", r"a\$b"], ["$p_{$", "_q", "r", "s"]
RNG = np.random.default_rng(2)
DATA = simulated(60).rename(columns=dict(zip("abc", Y, strict=True)))
DATA = DATA.assign(**dict(zip(X, RNG.uniform(1, 5, (4, 60)), strict=True)), g=["$u^{$", "_v"] * 30)
AT = DATA.iloc[[4]]


@pytest.fixture(scope="module")
def fit():
    return jc.fit("y ~ k + x + g", DATA, parts={"y": Y, "k": X}, method="logratio")


@pytest.fixture(scope="module")
def scalar():
    return jc.fit("z ~ k + x + g", DATA, parts={"k": X})


def dots(ax):
    return next(c for c in ax.collections if isinstance(c, matplotlib.collections.PathCollection))


def segments(ax):
    return np.array(next(c for c in ax.collections if hasattr(c, "get_segments")).get_segments())


PICTURES = {
    "coefficients": lambda plot, _: plot.coefficients(),
    "image": lambda plot, _: plot.coefficients(variable="k", image=True),
    "elasticities": lambda plot, _: plot.elasticities("k"),
    "differences": lambda plot, reference: plot.differences("k", reference),
    "share_ratios": lambda plot, _: plot.share_ratios("k"),
    "contrasts": lambda plot, _: plot.contrasts("g"),
    "scenario": lambda plot, _: plot.scenario("k", AT, direction=X[0]),
    "ternary": lambda plot, _: plot.ternary("k", AT, [-1, 0, 1], (X[0], X[1])),
    "reallocate": lambda plot, _: plot.reallocate("k", [-0.5, 0.5], X[0]),
    "diagnostics": lambda plot, _: plot.diagnostics(),
}
SHARES_ONLY = {
    "bounds": lambda plot, _: plot.bounds("k"),
    "stacked": lambda plot, _: plot.scenario("x", AT, stacked=True),
    "simplex_path": lambda plot, _: plot.simplex_path("k", AT, direction=[1, 2, 3, 4]),
}


@pytest.mark.parametrize("name", PICTURES | SHARES_ONLY)
def test_labels_stay_text_and_no_state_changes(fit, name, monkeypatch):
    monkeypatch.setattr(mathtext.MathTextParser, "parse", lambda _, text, *rest, **more: pytest.fail(f"math: {text}"))
    before = dict(dict.items(matplotlib.rcParams))
    assert (PICTURES | SHARES_ONLY)[name](fit.plot, Y[0])._repr_png_().startswith(b"\x89PNG")
    assert dict(dict.items(matplotlib.rcParams)) == before and not _pylab_helpers.Gcf.get_all_fig_managers()


@pytest.mark.parametrize("name", PICTURES)
def test_a_scalar_response_without_errors(scalar, name):
    figure = PICTURES[name](jc.Fit(scalar.estimate.replace(converged=False)).plot, X[0])
    assert figure.axes[0].has_data()


def test_intervals_are_the_table(fit):
    table, figure = fit.elasticities("k", level=0.8), fit.plot.elasticities("k", level=0.8)
    for ax, term in zip(figure.axes, X, strict=True):
        own = table[table["term"] == term]
        assert_allclose(dots(ax).get_offsets()[:, 0], own["estimate"])
        assert_allclose(segments(ax)[..., 0], own[["conf_low", "conf_high"]])
        assert [colors.to_hex(color) for color in dots(ax).get_facecolors()] == list(palette(Y).values())


def test_a_part_keeps_its_color_when_another_is_left_out(fit):
    drawn = dots(fit.plot.differences("x", Y[0]).axes[0]).get_facecolors()
    assert [colors.to_hex(color) for color in drawn] == list(palette(Y).values())[1:]


def test_bounds_are_the_extreme_coefficients(fit):
    ax, b = fit.plot.bounds("k").axes[2], fit.params.loc["k[r]"]
    assert_allclose(dots(ax).get_offsets()[:, 0], b)
    assert_allclose([line.get_xdata()[0] for line in ax.lines[1:]], [b.min(), b.max()])
    shift, drawn = fit.fittedvalues @ b, ax.collections[-2].get_paths()[0].vertices[:, 0]
    assert_allclose([drawn.min(), drawn.max()], [shift.min(), shift.max()])


def test_heat_map_cells_sit_under_their_labels(fit):
    ax = fit.plot.share_ratios("k", "r").axes[0]
    cells, table = ax.images[0].get_array(), fit.share_ratio_elasticities("k", "r")
    rows, columns = ([t.get_text().replace(r"\$", "$") for t in a.get_ticklabels()] for a in (ax.yaxis, ax.xaxis))
    for line in table.itertuples():
        cell = cells[rows.index(f"{line.x_num} / {line.x_den}"), columns.index(f"{line.y_num} / {line.y_den}")]
        assert_allclose(cell, line.estimate)
    assert cells.count() == len(table)


def test_scenario_lines_legend_and_range(fit):
    steps = [9.0, 0.0, -1.0]
    ax, table = fit.plot.scenario("x", AT, steps).axes[0], fit.scenario("x", AT, sorted(steps))
    assert [text.get_text().replace(r"\$", "$") for text in ax.get_legend().get_texts()] == Y
    for line, part in zip(ax.lines[:3], Y, strict=True):
        assert_allclose(line.get_xydata(), table.loc[table["part"] == part, ["x", "estimate"]])
    assert_allclose(ax.patches[-1].get_x(), DATA.x.max())


@pytest.mark.parametrize("relative", [False, True])
def test_an_axis_means_that_every_row_has_its_value(relative):
    data = DATA.assign(w=np.exp(DATA.x))
    fit = jc.fit("y ~ k + log(w) + g", data, parts={"y": Y, "k": X}, method="logratio")
    w, share = fit.plot.scenario("w", data, relative=relative).axes[0].lines[0].get_data()
    assert_allclose([w[0], w[-1]], [data.w.min(), data.w.max()])
    assert_allclose(share[::10], [fit.predict(data.assign(w=value))[Y[0]].mean() for value in w[::10]])


@pytest.mark.parametrize("ends", [(1990, 2020), (30, 290), (30, 390), (1100, 900_000), (1e-9, 1e9)])
def test_the_labels_of_a_log_axis_stay_apart(ends):
    ax = (figure := new_figure(6, 2)).add_subplot()
    log_axis(ax, *ends)
    ax.set_xlim(ends)
    figure.draw_without_rendering()
    labels = [label for label in ax.get_xticklabels(which="both") if ends[0] <= label.get_position()[0] <= ends[1]]
    assert len(labels) >= 3
    assert all(a.get_window_extent().x1 < b.get_window_extent().x0 for a, b in itertools.pairwise(labels))


def test_show_hands_the_figure_to_pyplot(fit, monkeypatch):
    shown, figure = [], fit.plot.contrasts("g")
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gcf()))
    figure.show()
    pyplot.close(figure)
    assert shown == [figure]


def test_a_reallocation_is_drawn_through_zero(fit):
    line = fit.plot.reallocate("k", [0.5, -0.5], target="r").axes[0].lines[1]
    low, high = fit.reallocate("k", [-0.5, 0.5], target="r")["estimate"][::3]
    assert_allclose(line.get_xydata(), [[-0.5, low], [0, 0], [0.5, high]])


def test_ternary_corners(fit):
    options = {"h": [-1, 0, 1], "direction": "r"}
    left = fit.plot.ternary("k", AT, parts=X[1:], **options).axes[0]
    shares = close(fit.scenario("k", AT, **options)[X[1:]].drop_duplicates())
    assert_allclose(left.lines[0].get_ydata(), shares[:, 0])
    assert [text.get_text() for text in left.texts] == X[1:]


def test_diagnostics_show_observed_fitted_and_residual(fit):
    top, bottom = fit.plot.diagnostics("clr").axes[2:4]
    assert_allclose(dots(top).get_offsets(), np.c_[fit.fittedvalues[Y[1]], DATA[Y[1]]])
    assert_allclose(dots(bottom).get_offsets()[:, 1], fit.residuals("clr")[Y[1]])


def test_a_table_too_large_for_intervals_becomes_an_image(fit, monkeypatch):
    monkeypatch.setattr(intervals, "MOST_PANELS", 2)
    for figure, table in (
        (fit.plot.elasticities("k"), fit.elasticities("k")),
        (fit.plot.differences("k", Y[1]), fit.elasticity_differences("k", Y[1])),
        (fit.plot.contrasts("g"), fit.contrasts("g")),
    ):
        assert_allclose(figure.axes[0].images[0].get_array().T.ravel(), table["estimate"])
    b = fit.params.loc[[f"k[{part}]" for part in X]].to_numpy()
    assert_allclose(fit.plot.coefficients().axes[0].images[0].get_array()[:4], b / np.abs(b).max())


def test_22_parts_differ_in_color_and_near_colors_in_dashes():
    shades, styles = palette(range(22)), dashes(range(22))
    assert len(set(shades.values())) == 22
    assert all(styles[i] != styles[j] for i, j in itertools.combinations(range(22), 2) if (j - i) % 8 == 0)


def test_pictures_that_do_not_apply(fit, scalar):
    for call, message in (
        (lambda: scalar.plot.bounds("k"), "plot.elasticities"),
        (lambda: scalar.plot.ternary("x", AT), "three parts"),
        (lambda: scalar.plot.scenario("x", AT, stacked=True), "Only shares"),
        (lambda: fit.plot.simplex_path("x", AT), "not a composition"),
        (lambda: fit.plot.ternary("k", AT, direction="r", parts=X[:2]), "three parts"),
    ):
        with pytest.raises(jc.DataError, match=message):
            call()


def texts(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def test_own_and_cross_elasticities_are_a_matrix(market):
    ax, shares = market.plot.elasticities("gcost").axes[0], market.fittedvalues
    slope = market.tidy().set_index("term").estimate["log(gcost)"]
    assert_allclose(ax.images[0].get_array(), slope * (np.eye(4) - shares.mean().to_numpy()))
    assert texts(ax.xaxis) == texts(ax.yaxis) == list(shares) and "whose gcost moves" in ax.get_xlabel()
    column = dots(market.plot.elasticities("gcost", direction="bus").axes[0]).get_offsets()[:, 0]
    assert_allclose(column, ax.images[0].get_array()[:, 1])


def test_a_shared_coefficient_has_one_line(market):
    panels = {ax.get_title(): texts(ax.yaxis) for ax in market.plot.coefficients().axes}
    assert panels == {"income": ["air", "bus", "car", "train"], "log(gcost)": ["(all)"], "wait": ["(all)"]}
    (ax,) = market.plot.coefficients(variable="gcost").axes
    assert_allclose(dots(ax).get_offsets()[0, 0], market.tidy().set_index("term").estimate["log(gcost)"])


def test_a_scenario_sets_one_parts_value(market):
    data = jc.datasets.load("travel_mode")
    ax = market.plot.scenario("gcost", None, [-20, 20], "bus").axes[0]
    for cost, share in ax.lines[0].get_xydata():
        changed = data.assign(gcost=data.gcost.astype(float).mask(data["mode"] == "bus", cost))
        assert_allclose(share, market.predict(changed)["air"].mean())
    assert ax.get_xlabel().startswith("gcost of bus")


def test_an_event_study_lies_along_time_with_its_base_at_zero(event_study):
    figure, times = event_study.plot.coefficients(), [t for t in range(-10, 5) if t != -1]
    assert [ax.get_title() for ax in figure.axes] == list(event_study.params)
    ax, wanted = figure.axes[1], event_study.params["robbery"]
    assert_allclose(dots(ax).get_offsets(), [[t, wanted[f"C(event_time, Treatment(-1))[T.{t}]"]] for t in times])
    assert_allclose(ax.collections[-1].get_offsets(), [[-1, 0]])
    assert "Not shown: unemployment" in figure.get_suptitle()
    assert_allclose(dots(event_study.plot.contrasts("event_time").axes[0]).get_offsets()[:, 0], times)


def test_a_factor_of_many_levels_is_drawn_only_if_asked_for(dummies):
    figure = dummies.plot.coefficients()
    assert [ax.get_title() for ax in figure.axes] == ["post"] and "Not shown: C(state)" in figure.get_suptitle()
    assert len(dots(dummies.plot.coefficients(variable="state").axes[0]).get_offsets()) == 49


def test_changed_parts_shows_the_top_parts_and_the_infinite_ones(rodents):
    table = rodents.changed_parts("exclosure").set_index("part")
    named, everything = rodents.plot.changed_parts("exclosure", top=12, alpha=0.3).axes
    best = table.nsmallest(12, "p_value").sort_values("estimate", ascending=False)
    assert texts(named.yaxis) == list(best.index) and np.isinf(best.estimate).any()
    best, finite = best[np.isfinite(best.estimate)], table[np.isfinite(table.estimate)]
    assert_allclose(dots(named).get_offsets()[:, 0], best.estimate)
    assert (np.ptp(dots(named).get_facecolors()[:, :3], axis=1) > 0).tolist() == (best.q_value < 0.3).tolist()
    assert_allclose(np.sort(dots(everything).get_offsets()[:, 1]), np.sort(-np.log10(finite.p_value)))
    assert [len(marks.get_offsets()) for marks in everything.collections] == [20, 1, 2]
    for options, message in (({"top": 0}, "top"), ({"alpha": 5}, "alpha")):
        with pytest.raises(jc.DataError, match=message):
            rodents.plot.changed_parts("exclosure", **options)


PINNED = {
    "intervals": lambda plot: plot.coefficients(),
    "image": lambda plot: plot.coefficients(image=True),
    "undetermined": lambda plot: plot.coefficients("alr", "n_dipodomys_spectabilis", image=True),
    "ilr": lambda plot: plot.coefficients("ilr"),
    "elasticities": lambda plot: plot.elasticities("year"),
    "bounds": lambda plot: plot.bounds("year"),
    "contrasts": lambda plot: plot.contrasts("exclosure"),
    "scenario": lambda plot: plot.scenario("year", "center", [-1, 1]),
    "ternary": lambda plot: plot.ternary("year", "center", [-1, 1]),
    "diagnostics": lambda plot: plot.diagnostics("pearson", parts="n_dipodomys_spectabilis"),
}


@pytest.mark.parametrize("name", PINNED)
def test_pinned_parts_break_no_picture(rodents, name):
    figure = PINNED[name](rodents.plot)
    figure.draw_without_rendering()
    assert figure.axes[0].has_data() and np.isfinite([ax.get_xlim() for ax in figure.axes]).all()


def test_many_parts_are_cut_to_the_largest(rodents, monkeypatch):
    monkeypatch.setattr(intervals, "MOST_PANELS", 10)
    legend = rodents.plot.scenario("year", "center", [-1, 1]).axes[0].get_legend()
    assert {text.get_text() for text in legend.get_texts()} == set(rodents.fittedvalues.mean().nlargest(8).index)
