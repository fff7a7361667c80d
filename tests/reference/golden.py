"""The fits whose results are frozen in golden.json. Run this file to freeze them after a change that is meant."""

import json
import warnings
from pathlib import Path

import jaxcoda as jc

PATH = Path(__file__).with_suffix(".json")
LAKE = "sand + silt + clay ~ log(depth)"
NESTS = {"needs": ["food", "fuel"], "wants": ["clothing", "other"]}
BUDGET = "food + fuel + clothing + other ~ log(spending) + age"
ZEROS = jc.ZeroReplacement(value=0.001)

CASES = {
    **{method: (LAKE, {"method": method, "vcov": "HC1"}) for method in ("kl", "js", "hellinger", "chi2", "zadr")},
    **{method: (LAKE, {"method": method, "vcov": "classical"}) for method in ("logratio", "dirichlet")},
    "tv": (LAKE, {"method": "tv"}),
    "precision": (LAKE, {"method": jc.Dirichlet(precision="log(depth)"), "vcov": "HC0"}),
    "scalar": ("sand ~ log(depth)", {"vcov": "HC3"}),
    "total": ("I(sand * depth) + silt + clay ~ log(depth)", {"method": jc.LogRatio(total=True), "vcov": "classical"}),
    "available": (BUDGET, {"available": "nonzero", "vcov": "HC0"}),
    "nested kl": (BUDGET, {"nests": NESTS, "vcov": "HC0"}),
    "sequential": (BUDGET, {"method": "logratio", "zeros": ZEROS, "nests": jc.Nests(NESTS, None, True), "vcov": "HC0"}),
    **{f"default {method}": (LAKE, {"method": method, "vcov": "robust"}) for method in ("kl", "logratio", "dirichlet")},
    "default scalar": ("sand ~ log(depth)", {"vcov": "robust", "weights": "depth"}),
    "default absorbed": ("food ~ log(spending) | age", {"vcov": "robust"}),
    "lasso": (LAKE + " + depth", {"penalty": jc.Lasso(0.01)}),
    "grouped": (LAKE + " + depth", {"method": "dirichlet", "penalty": jc.ElasticNet(0.1, 0.5, grouped=True)}),
}


def results(name):
    formula, options = CASES[name]
    data = jc.datasets.load("arctic_lake" if "sand" in formula else "uk_budget")
    fit = jc.fit(formula, data.query("fuel > 0") if "fuel" in data else data, **options)
    table = fit.tidy() if name != "tv" else fit.params.stack().to_frame("estimate")
    errors = table.std_error.tolist() if "vcov" in options else []
    errors += table.df.tolist() if options.get("vcov") == "robust" else []
    return {"objective": fit.objective, "estimate": table.estimate.tolist(), "std_error": errors}


if __name__ == "__main__":
    warnings.simplefilter("error")
    PATH.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(results(name))}' for name in CASES) + "\n}\n")
