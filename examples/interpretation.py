"""Every kind of table and picture that interprets a fit, on the 1992 UK election and on household budgets.

python examples/interpretation.py [FOLDER]
"""

import sys
from pathlib import Path

import jaxcoda as jc


def main(folder: Path) -> None:
    votes, budgets = jc.datasets.load("uk_1992"), jc.datasets.load("uk_budget")
    parts = {"vote": ["conservative", "labour", "libdem"], "last": "previous_*"}
    # The paper's tables have the classical errors of least squares.
    election = jc.fit("vote ~ last + incumbent", votes, parts=parts, method="logratio", vcov="classical")
    labour = jc.fit("labour ~ last + incumbent", votes, parts=parts, vcov="classical")
    goods = ["food", "fuel", "clothing", "alcohol", "transport", "other"]
    budget = jc.fit("goods ~ log(spending) + age + C(children)", budgets, parts={"goods": goods})
    seat, household, toward, mixed = votes.iloc[[0]], budgets.iloc[[1]], "previous_labour", [0.2, 0.3, 0.5]
    amounts = [-0.1, -0.05, 0.05, 0.1]

    tables = {
        "elasticities": election.elasticities("last"),
        "semi_elasticities": budget.elasticities("age", kind="eydx"),
        "differences": election.elasticity_differences("last", reference="conservative"),
        "share_ratios": election.share_ratio_elasticities("last"),
        "scalar_share_ratios": labour.share_ratio_elasticities("last"),
        "variation_vertex": election.variation_table("last", seat, direction=toward, total=50_000),
        "variation_direction": election.variation_table("last", seat, direction=mixed, total=50_000),
        "variation_scalar_response": labour.variation_table("last", seat, direction=toward),
        "variation_scalar_variable": budget.variation_table("spending", household, relative=True, total=90),
        "reallocation": election.reallocate("last", 0.02, source="previous_conservative", target=toward),
        "reallocation_to_one_part": election.reallocate("last", amounts, target=toward, at="center"),
        "contrasts": election.contrasts("incumbent"),
        "aggregate_elasticities": budget.elasticities("spending", average="aggregate"),
        "elasticities_by_group": budget.elasticities("spending", by="children"),
        "comparison": budget.compare(budgets, budgets.assign(spending=1.1 * budgets.spending, age=budgets.age + 5)),
    }
    figures = {
        "path_vertex": election.plot.simplex_path("last", seat, direction=toward),
        "path_direction": election.plot.simplex_path("last", seat, direction=mixed),
        "scenario": election.plot.scenario("last", seat, direction=toward),
        "scenario_scalar_response": labour.plot.scenario("last", seat, direction=mixed),
        "scenario_scalar_variable": budget.plot.scenario("spending", budgets, relative=True),
        "reallocation": election.plot.reallocate("last", amounts, target=toward, at="center"),
        "ternary": election.plot.ternary("last", seat, direction=toward),
        "elasticities": budget.plot.elasticities("spending"),
        "bounds": election.plot.bounds("last"),
        "differences": election.plot.differences("last", reference="conservative"),
        "differences_scalar_response": labour.plot.differences("last", reference=toward),
        "share_ratios": election.plot.share_ratios("last"),
        "coefficients": budget.plot.coefficients(),
        "coefficient_image": election.plot.coefficients(variable="last", image=True),
        "contrasts": election.plot.contrasts("incumbent"),
        "diagnostics": election.plot.diagnostics(),
    }

    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table = table.reset_index() if table.index.name else table
        table.to_csv(folder / f"{name}.csv", index=False)
        print(f"\n{name}\n{table.head(9).round(4).to_string(index=False)}")
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=90)
    print(f"\nWrote {len(tables)} tables and {len(figures)} pictures to {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output/interpretation"))
