"""Whatever a file holds, opening and using it runs no code, and ends in a result or a `DataError`."""

import ast
import copy
import functools
import io
import json
import random
import re
import sys
import zipfile

import formulaic
import numpy as np
import pandas as pd
import pytest
from formulaic.parser import DefaultFormulaParser
from formulaic.transforms import TRANSFORMS
from numpy.testing import assert_array_equal
from test_storage import DATA, SAVED, npy

import jaxcoda as jc
from jaxcoda.design import expressions, operations
from jaxcoda.design.expressions import as_columns, evaluate, vet
from jaxcoda.design.formula import Names, Stored
from jaxcoda.design.problem import prepare
from jaxcoda.design.terms import Term, parse_terms

VARIABLES = {
    "_v0_": pd.Series(np.linspace(1, 9, 40)),
    "_v1_": pd.Series(["aaa", "9"] * 20, dtype=object),
    "_v2_": pd.Series([True, False] * 20),
    "_v3_": pd.Series(pd.date_range("2020-01-01", periods=40)),
}
LEAVES = [*VARIABLES] * 4 + ["0", "3", "-1", "2.5", "9**9", "10**18", "1e999", "'a'", "'%999999999d'", "None", "[1, 2]"]
LEAVES += ["poly(_v0_, 1)", "np.array(_v0_)", "_v1_.map({'aaa': 9**9, '9': 'a'})", "np.arange(9999)", "int", "print"]
ODD = [None, True, -1, 0, 3, 10**12, 1.5, "", "x", "_v9_", [], [[]], [0, 10**12], {}, {"array": "rows/weights"}]
ARRAYS = [np.zeros(0), np.zeros(()), np.zeros((0, 10**12)), np.zeros(3, "U1"), np.ones((3, 3)), np.full(60, 10**12)]


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def written(path, contents):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return path


def edited(source, path, change):
    contents = members(source)
    change(form := json.loads(contents["fit.json"]))
    return written(path, contents | {"fit.json": json.dumps(form)})


def places(value):
    """Every container in a JSON value, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def random_expression(rng, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice(LEAVES)
    first, *rest = (random_expression(rng, rng.randrange(depth)) for _ in range(rng.choice([1, 2, 2, 3])))
    name = rng.choice([name for name in operations.FUNCTIONS if rng.random() < 0.2 or not name.startswith("np.")])
    return rng.choice(
        [
            f"{name}({', '.join([first, *rest])})",
            f"({first}).{rng.choice(list(operations.METHODS))}({', '.join(rest)})",
            f"({first} {rng.choice(['+', '-', '*', '**', '%', '//', '<', '&', '<<', '@'])} {rng.choice(LEAVES)})",
            rng.choice([f"({first})[{rng.choice(LEAVES)}]", f"({first}).dt.year", f"[{', '.join([first, *rest])}]"]),
        ]
    )


def try_expression(text):
    """Whether it has a value. One that `vet` passes never reaches `eval`, and changes no column."""
    variables = copy.deepcopy(VARIABLES)
    try:
        vet(Names([], {}), [Term((text,))])
        value = evaluate(text, text, variables, {})
    except jc.DataError as error:
        assert not isinstance(error.__cause__, MemoryError | Ran), text
        return False
    finally:
        assert all(variables[alias].equals(column) for alias, column in VARIABLES.items()), text
    assert getattr(value, "nbytes", sys.getsizeof(value)) < 1e7, text
    return True


def try_changed_file(rng, name, path):
    """Whether a file with one value or array changed still works."""
    contents, rows = members(SAVED / f"{name}.jaxcoda"), json.loads((SAVED / "expected.json").read_text())[name]["rows"]
    form = json.loads(contents["fit.json"])
    if (kind := rng.random()) < 0.2:
        old = rng.choice(form["specification"]["design"]["factors"])["expression"]
        new = re.sub(r"_v\d_", re.search(r"_v\d_", old)[0], random_expression(rng, 2))
        form = json.loads(json.dumps(form).replace(f'"expression": "{old}"', f'"expression": "{new}"'))
    elif kind < 0.4:
        contents[rng.choice(sorted(contents))] = npy(rng.choice(ARRAYS))
    else:
        owner, key = rng.choice(list(places(form)))
        owner.pop(key) if rng.random() < 0.15 else owner.__setitem__(key, rng.choice(ODD))
    try:
        fit = jc.load(written(path, contents | {"fit.json": json.dumps(form)}))
        str(fit.summary()), repr(fit), fit.tidy(), fit.predict_interval(pd.DataFrame(rows))
    except jc.DataError as error:
        assert not isinstance(error.__cause__, Ran)
        return False
    return True


class Ran(Exception):
    pass


@pytest.fixture
def nothing_runs(monkeypatch):
    """Fails where an expression reaches `eval`, or formulaic's parser is given more than the stand-ins f0:f1."""
    tokens = DefaultFormulaParser.get_tokens_from_formula

    def refuse(*args):
        raise Ran

    def stand_ins(self, formula, **options):
        return tokens(self, formula, **options) if set(formula) <= set("f0123456789:") else refuse()

    monkeypatch.setattr(expressions, "_own_step", refuse)
    monkeypatch.setattr(DefaultFormulaParser, "get_tokens_from_formula", stand_ins)


@pytest.mark.filterwarnings("ignore")
def test_any_expression_has_a_small_value_or_is_refused(nothing_runs):
    rng = random.Random(0)
    assert 100 < sum(try_expression(random_expression(rng, 3)) for _ in range(1500)) < 1400


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["spline", "long", "panel", "nested", "bootstrap", "precision"])
def test_any_changed_file_works_or_is_refused(name, nothing_runs, tmp_path):
    rng = random.Random(name)
    assert 0 < sum(try_changed_file(rng, name, tmp_path / "fit") for _ in range(60)) < 60


def test_a_refit_of_a_saved_fit_runs_no_code(nothing_runs):
    assert list(jc.load(SAVED / "panel.jaxcoda").term_tests().index) == ["x", "g"]
    for formula, method in (("a + b ~ x.pipe(print)", None), ("a + b ~ x", jc.Dirichlet("x.pipe(print)"))):
        with pytest.raises(jc.DataError, match="cannot hold x.pipe"):
            prepare(Stored(formula), DATA, method=method)


@pytest.mark.parametrize("code", ["scale(print('RAN')) ~ x", "scale(print('RAN'))", "(a+b+c+x+z+w+g+d):" * 999 + "x"])
@pytest.mark.parametrize("place", ["formula", "precision", "between"])
def test_no_formula_of_a_file_is_run(place, code, nothing_runs, tmp_path, capsys):
    def change(form):
        owner = next(owner for owner, key in places(form) if key == place and isinstance(owner[key], str))
        owner[place] = f"a + b + c ~ {code}" if place == "formula" else code

    source = SAVED / {"formula": "spline.jaxcoda", "precision": "precision.jaxcoda", "between": "nested.jaxcoda"}[place]
    with pytest.raises(jc.DataError, match="one ~|cannot hold|multiplies out"):
        jc.load(edited(source, tmp_path / "fit", change))
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    "text",
    [
        "'a' * 10**10",
        "[0] * 10**10",
        "_v1_ * 10**10",
        "np.multiply(_v1_, 10**10)",
        "'%999999999d' % 1",
        "np.arange(10**10)",
        "np.linspace(0, 1, 10**10)",
        "list(range(10**10))",
        "round(5, -10**9)",
        "poly(_v0_, 10**9, raw=True)",
        "bs(bs(_v0_, 900), 900)",
        "cr(_v0_, 10**5)",
        "poly(_v0_, 1) * np.arange(9999)",
        "np.array([np.arange(9999)])[0, [0] * 9999]",
        "[[0] * 9999] * 9999",
        "np.array([[0]] * 999) @ np.array([np.arange(9999)])",
        "_v1_" + ".replace('a', 'aaaaaaaaaa', regex=True)" * 12,
        "_v1_" + ".str.replace('a', 'aaaaaaaaaa')" * 12,
    ],
)
def test_what_would_fill_the_memory_is_refused(text, nothing_runs):
    assert not try_expression(text)


def test_numbers_are_float64():
    assert evaluate("9**9**9**9", "", {}, {}) == np.inf
    assert [repr(evaluate(text, "", {}, {})) for text in ("2**3", "7 // 2", "4 / 2", "2**-1")] == [
        "8",
        "3",
        "2.0",
        "0.5",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "np.select([_v0_ < 2, _v0_ < 5], [1, _v0_], default=-_v0_ % 3)",
        "_v1_.str.replace('a', 'bb').str[1:].str.len().mul(_v3_.dt.day // 7).round(1)",
        "scale(bs(_v0_, knots=np.log([9, 99]))) ",
        "poly(_v0_, 2)[:, 1] * ~_v2_ + (_v1_ + 'x' == '9x') + (_v3_ > '2020-01-09')",
        "np.interp(_v0_, np.linspace(0, 9, 3), range(3)).clip(max=1.5)",
        "poly(_v0_, 3)[:, [0, 2]] @ ([2] * 2) + np.log(_v0_, dtype='f4') * (1 << 3) * (0 or 2) * (1 in [1])",
        "np.nan_to_num(scale(_v0_)) + _v0_.map(lambda v: v + 1)",
    ],
)
def test_the_walk_gives_what_python_would(text):
    expected = eval(ast.unparse(ast.parse(text)), TRANSFORMS | VARIABLES)
    assert_array_equal(as_columns(evaluate(text, "", VARIABLES, {})), as_columns(expected))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(_v0_ > 2) + (_v0_ > 5) + _v1_.str.contains('a')", lambda x, a: 1 * (x > 2) + 1 * (x > 5) + a),
        ("-(_v0_ > 2) - (_v0_ > 5)", lambda x, a: -1 * (x > 2) - 1 * (x > 5)),
        ("np.add(_v0_ > 2, _v0_ > 5)", lambda x, a: 1 * (x > 2) + 1 * (x > 5)),
        ("~((_v0_ > 2) * (_v0_ < 5))", lambda x, a: (x <= 2) | (x >= 5)),
        ("2 < _v0_ < 5 or _v1_ in ['aaa']", lambda x, a: ((x > 2) & (x < 5)) | a),
    ],
)
def test_conditions_are_counted_and_joined_by_row(text, expected):
    value = evaluate(text, "", VARIABLES, {})
    assert_array_equal(value, expected(VARIABLES["_v0_"], VARIABLES["_v1_"] == "aaa"))


def test_the_terms_of_format_1_keep_their_meaning(nothing_runs, tmp_path):
    """There the sum of two conditions was their "or", and a left side could take a part away."""
    old = jc.load(SAVED / "terms.jaxcoda")
    old.save(tmp_path / "again")
    x, z = np.array([2.0, 6, 8]), np.array([1.0, -1, 1])
    columns = np.array([x**0, (x > 5) | (z > 0), x + 2 * x**2, np.log(x), z / 8])
    for fit in (old, jc.load(tmp_path / "again")):
        assert fit.predict({"x": x, "z": z}).to_numpy() == pytest.approx(fit.params.to_numpy().ravel() @ columns)
        assert len(fit.term_tests()) == 4  # which reads the rows by the formula, and must reach the same fit


@pytest.mark.parametrize("term", ["scale(x)", "poly(x, 2)", "bs(x, 4)", "cr(x, 3)", "cc(x, 3)"])
def test_a_transform_never_learns_from_new_rows(term, tmp_path):
    def forget(i, form):
        del form["specification"]["design"]["factors"][0]["transforms"][0]["state"]["mapping"][i]

    fit = jc.fit(f"a + b ~ {term}", DATA)
    fit.save(tmp_path / "whole")
    ((_, state),) = next(iter(fit.estimate.spec.design.factors.values())).state.items()
    for i in range(len(state)):
        with pytest.raises(jc.DataError, match="Cannot open"):
            jc.load(edited(tmp_path / "whole", tmp_path / "fit", functools.partial(forget, i)))


def test_what_a_file_declares_is_not_allocated(tmp_path):
    contents, header = members(SAVED / "spline.jaxcoda"), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)})
    for change, message in [
        ({"limits.npy": header.getvalue()}, "damaged"),
        ({"fit.json": b"[" + b"[]," * 100_000 + b"0]"}, "unpacks to"),
        ({"fit.json": b"[" * 10_000}, "damaged"),
    ]:
        with pytest.raises(jc.DataError, match=message):
            jc.load(written(tmp_path / "fit", contents | change), max_bytes=10**6)


def random_formula(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice([*"abcde", "log( x )", "{x+1}", "x.dt.year", "C(g, T('s'))", "np.f(x)[0]", "1", "2.5"])
    left, right = random_formula(rng, depth - 1), random_formula(rng, depth - 1)
    joined = left + rng.choice([" + ", "+", " - ", "*", ":", " / ", " %in% "]) + right
    return rng.choice(
        [joined, joined, joined, f"({joined})", f"(-{left})", f"({left} + 0)", f"({joined} + p{depth} + q{depth})^2"]
    )


def test_terms_are_formulaics():
    rng, compared = random.Random(0), 0
    for text in (random_formula(rng, 3) for _ in range(300)):
        try:
            terms = formulaic.Formula(text)
        except (formulaic.errors.FormulaicError, TypeError):
            continue
        expected = [tuple(f.expr for f in term.factors if f.eval_method.value != "literal") for term in terms]
        assert [term.factors for term in parse_terms(text, False)] == expected, text
        compared += 1
    assert compared > 150
