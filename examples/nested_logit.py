"""Fry and Chong's comparison on budget shares: the ordinary against the nested logit, each with its replacement."""

import pandas as pd

import jaxcoda as jc

NESTS = {"necessities": ["food", "fuel"], "discretionary": ["clothing", "alcohol", "transport", "other"]}
FORMULA = "budget ~ log(spending) + age + children"


def main() -> None:
    data, parts = jc.datasets.load("uk_budget"), {"budget": [good for nest in NESTS.values() for good in nest]}
    # Classical errors make `iia_test` the paper's likelihood ratio.
    paper = {"method": "logratio", "zeros": jc.ZeroReplacement(value=0.001), "vcov": "classical"}
    fits = {
        # Without nests a zero takes its mass from the whole row; with them, from its own nest.
        "ordinary": jc.fit(FORMULA, data, parts=parts, **paper),
        "nested": jc.fit(FORMULA, data, parts=parts, nests=NESTS, **paper),
        "nested kl": jc.fit(FORMULA, data, parts=parts, nests=NESTS),
    }
    for name in ("nested", "nested kl"):
        print(f"{name}\n{fits[name].dissimilarity.round(2)}\n{fits[name].iia_test()}\n")

    print("Average elasticity of each share to total spending")
    effects = {name: fit.elasticities("spending").set_index("part").estimate for name, fit in fits.items()}
    print(pd.DataFrame(effects).round(2))

    print("\nHow the nested log-ratio fit's lambdas depend on the replacement value")
    table = fits["nested"].zero_sensitivity([0.0001, 0.001, 0.005]).query("equation == 'dissimilarity'")
    print(table.pivot(index="value", columns="part", values="estimate").round(2))


if __name__ == "__main__":
    main()
