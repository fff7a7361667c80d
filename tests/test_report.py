"""The report: whole for every kind of fit, true to the numbers, and inert whatever the labels."""

import base64
import html
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import LAKE, SEDIMENT

import jaxcoda as jc
from jaxcoda.presentation import selection
from jaxcoda.report import blocks, effects, render, scope
from jaxcoda.report.readings import WORDINGS, read

NESTS = jc.Nests({"coarse": ["sand"], "fine": ["silt", "clay"]}, "w", sequential=True)
KINDS = {
    "nested": (LAKE, {"method": "logratio", "nests": NESTS}, "against the ordinary logit"),
    "penalized": (LAKE, {"penalty": jc.Lasso(0.05)}, "The penalty kept: log(depth)"),
    "penalized to nothing": (LAKE, {"penalty": jc.Lasso(50.0)}, "depend on no variable"),
    "available": ("sand + silt + mud ~ log(depth)", {"available": "nonzero"}, "every part on offer"),
    "scalar response": ("depth ~ s", {"parts": {"s": SEDIMENT}}, "Parts of s"),
}


@pytest.fixture
def data(lake):
    return lake.assign(w=1 + lake.index % 3, mud=lake.clay.mask(lake.clay < 4, 0), shift=np.log(lake.depth / 40))


def pictures(page):
    return [ElementTree.fromstring(base64.b64decode(code)) for code in re.findall(r'base64,([^"]*)"', page)]


@pytest.mark.parametrize(("formula", "options", "phrase"), KINDS.values(), ids=KINDS)
def test_every_kind_of_fit_has_a_whole_report(data, formula, options, phrase):
    page = render(jc.fit(formula, data, **options))
    assert re.findall("<h2>(.*)</h2>", page) == ["Model", "Effects", "Tests", "Coefficients", "Fit", "Data"]
    assert phrase in page and "left out" not in page and ">nan<" not in page and len(pictures(page)) >= 2
    assert all(target.startswith(("#", "data:")) for target in re.findall(r'(?:src|href)="([^"]*)"', page))


def test_labels_stay_text(data):
    label = "<script>$x^{ {{ 7*7 }} 漢\x1b"
    table = data.assign(bank=np.resize([label, "!plain", None], 39)).rename(columns={"sand": "<i>sand"})
    with pytest.warns(UserWarning, match="Dropped 13"):
        fit = jc.fit("s ~ bank", table, parts={"s": ["<i>sand", "silt", "clay"]})
    page = render(fit, title="<u>", source="<em>", notes=["<b>"])
    assert not re.search("<(script|i|u|em|b)>", page) and html.escape(label) in page
    assert page.index("&lt;b&gt;") < page.index("<h2>Effects")
    assert "26 of 39" in page and "2, 5, 8, 11" in page
    texts = [node.text or "" for picture in pictures(page) for node in picture.iter()]
    assert any(label[:-1] in text for text in texts)


def higher(name):
    return lambda table: table.assign(**{name: table[name] * 1.01})


@pytest.mark.parametrize(
    ("formula", "opening", "before", "after", "measure"),
    [
        (LAKE, "Where depth is 1% higher", None, higher("depth"), lambda a, b: 100 * (b / a - 1)),
        (
            "sand + silt + clay ~ shift",
            "Per unit of shift",
            None,
            lambda table: table.assign(shift=table["shift"] + 1e-5),
            lambda a, b: 100 * (b - a) / 1e-5,
        ),
        (
            "sand + silt + clay ~ deep",
            "Where deep is True rather than False",
            lambda table: table.assign(deep=False),
            lambda table: table.assign(deep=True),
            lambda a, b: 100 * (b - a),
        ),
        ("depth ~ s", "Where sand is 1% higher relative", None, higher("sand"), lambda a, b: b - a),
    ],
)
def test_readings_match_predictions(data, monkeypatch, formula, opening, before, after, measure):
    monkeypatch.setattr(effects, "picture", lambda draw, caption: blocks.paragraph(caption))
    table = data.assign(deep=data.depth > 40)
    fit = jc.fit(formula, table, parts={"s": SEDIMENT})
    change = pd.DataFrame(measure(fit.predict(table.pipe(before or pd.DataFrame)), fit.predict(after(table)))).mean()
    section = effects.effect_sections(fit, scope.Scope.of(fit.estimate))
    (lines,) = (block.content for block in section.blocks if block.kind == "bullets")
    lines = [line for line in lines if line.startswith(opening)]
    assert lines
    (shown,) = (block.content for block in section.blocks if block.kind == "table")
    estimates = [abs(float(row[shown["headings"].index("estimate")])) for row in shown["rows"]]
    for line in lines:
        part, size = re.search(r"the fitted (?:share of )?(\w+) \D*([\d.]+)", line).groups()
        # A reading is the first-order value, to three digits, of a step of 1%.
        assert_allclose(float(size) * (-1 if re.search("lower|falls", line) else 1), change[part], rtol=0.02)
        assert np.isclose(estimates, float(size), rtol=0.006).any(), "the table has the sentence's unit"


def test_an_uncertain_effect_gets_no_direction():
    line = {"part": ["a"], "term": "x", "estimate": -0.5, "std_error": 0.3}
    wording = WORDINGS["continuous", "eyex"]
    (unclear,) = read(pd.DataFrame(line | {"conf_low": -1.1, "conf_high": 0.1}), wording, "x", True)
    (clear,) = read(pd.DataFrame(line | {"conf_low": -0.9, "conf_high": -0.1}), wording, "x", True)
    assert "includes 0" in unclear and clear.endswith("about 0.5% lower (95% interval 0.1 to 0.9).")


def test_readings_say_what_they_leave_out():
    lines = pd.DataFrame({"part": "a", "level": list("pqrst"), "estimate": 1.0, "std_error": 0.1, "conf_high": 3.0})
    wording = WORDINGS["discrete", "change"]
    assert read(lines.assign(conf_low=0.5), wording, "g", False, "o")[-1].startswith("In 2 more lines")
    (unclear,) = read(lines.assign(conf_low=-1.0), wording, "g", False, "o")
    assert "from g = o includes 0" in unclear and "may still differ" in unclear


def test_variables_past_the_limits_are_read_or_named(data, monkeypatch):
    monkeypatch.setattr(effects, "MAX_PLOTTED", 0)
    monkeypatch.setattr(effects, "MAX_VARIABLES", 1)
    fit = jc.fit("sand ~ year + w", data.assign(year=1980 + data.index))
    opening, _, readings, numbers, rest = effects.effect_sections(fit, scope.Scope.of(fit.estimate)).blocks
    assert "have plots" in opening.content and numbers.kind == "table" and rest.content.endswith(": w.")
    assert readings.content[0].startswith("Per unit of year, the fitted sand falls")
    assert f"rate of {-fit.params.loc['year', 'sand']:.3g} " in readings.content[0]


def test_small_parts_and_omitted_terms_are_named_and_not_shown(data, monkeypatch):
    monkeypatch.setattr(selection, "MAX_PARTS", 2)
    monkeypatch.setattr(selection, "TOP_PARTS", 2)
    fit = jc.fit(f"{LAKE} + C(w)", data)
    page = render(fit, omit="w")
    assert (
        "2 of the 3 parts, those with the largest mean shares: silt, clay" in page and "not shown</dt><dd>C(w)" in page
    )
    assert f"depth = {data.depth.mean():.4g}, w = 1." in page
    results = page[page.index('<section id="effects">') : page.index('<section id="data">')]
    assert "<td>silt" in results and "<td>sand" not in results and "<td>C(w)" not in results and "<h3>w" not in page
    assert not any(node.text == "sand" for picture in pictures(results) for node in picture.iter())
    assert scope.Scope.of(fit.estimate, ["C( w )"]).omitted == ("C(w)",)
    with pytest.raises(jc.DataError, match="Did you mean 'depth'"):
        render(fit, omit=["dept"])


def section(page, name):
    return html.unescape(re.search(f'<section id="{name}">.*?</section>', page, re.DOTALL)[0])


def test_own_elasticities_are_read_out(market):
    page, slope = render(market, omit=["wait", "income"]), market.tidy().set_index("term").estimate["log(gcost)"]
    for part, share in market.fittedvalues.mean().items():
        size = -slope * (1 - share)
        assert (
            f"gcost for {part} is 1% higher, the fitted share of {part} is on average about {size:.3g}% lower" in page
        )
    assert "left out" not in page and "<td>wait" not in section(page, "coefficients")


def test_a_by_part_factor_is_read_for_each_part():
    data = jc.datasets.load("travel_mode").assign(slow=lambda table: (table.wait > 40) * 1)
    fit = jc.fit("choice ~ slow", data, long=jc.Long("individual", "mode"), by_part=["slow"])
    before, after = (fit.predict(data.assign(slow=data.slow.mask(data["mode"] == "bus", v))).bus.mean() for v in (0, 1))
    sentence = (
        f"slow for bus is 1 rather than 0, the fitted share of bus is on average about {100 * (before - after):.3g}"
    )
    assert sentence in render(fit, parts=["bus", "car"])


def test_a_panel_leaves_its_effects_out(event_study, dummies):
    page = render(event_study, omit="unemployment", parts="robbery")
    assert re.findall("<h3>(.*)</h3>", section(page, "effects")) == ["event_time"] and "state (50 levels)" in page
    (drawn,) = pictures(section(page, "coefficients"))
    assert any("the base level, -1" in (node.text or "") for node in drawn.iter())
    page = render(dummies, parts="robbery")
    assert "not shown</dt><dd>C(state)" in page and "[T." not in page and "<h3>state" not in page


def test_unit_trends_give_no_effect_of_the_year(data):
    panel = data.assign(unit=data.index % 6, year=data.index // 6)
    page = render(fit := jc.fit(f"{LAKE} + C(unit):year | unit + year", panel))
    with pytest.raises(jc.DataError, match="'year' is absorbed"):
        fit.elasticities("year", "dydx")
    assert len(fit.elasticities("depth", at="center")) == 3
    assert "effects of depth" in page and "effects of year" not in page and "effects of unit" not in page


def test_many_parts_lead_with_those_that_changed(rodents):
    page, table = render(rodents), rodents.changed_parts("year")
    assert re.findall("<h2>(.*)</h2>", page)[:3] == ["Model", "Changes", "Effects"] and "left out" not in page
    higher = re.findall(r"Higher, with q < 0.05: (.*)\.", section(page, "changes"))[-1]
    assert set(higher.split(", ")) == set(table.part[(table.q_value < 0.05) & (table.estimate > 0)])
    assert rodents.summary().notes and all(note in section(page, "model") for note in rodents.summary().notes)


def test_two_parts_are_in_log_odds(data):
    fit = jc.fit("sand + clay ~ log(depth)", data)
    shown, slope = section(render(fit), "coefficients"), 2 * fit.params.loc["log(depth)", "sand"]
    assert f">{slope:.4g}<" in shown and f">{np.exp(slope):.4g}<" in shown and "clr" not in shown
    assert any("log odds" in (node.text or "") for node in pictures(shown)[0].iter())
