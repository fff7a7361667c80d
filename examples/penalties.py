"""Penalized KL regression, as in section 4 of Alenazi's paper, on the 1992 UK election.

Does the county add anything to the previous vote and the incumbent's party? There is a column for nearly every
county, and some counties have one constituency.

python examples/penalties.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np

import jaxcoda as jc

FORMULA = "vote ~ previous + incumbent + county"
PARTS = {"vote": ["conservative", "labour", "libdem"], "previous": "previous_*"}


def main(folder: Path) -> None:
    data = jc.datasets.load("uk_1992").dropna()
    # As in the paper: 11 values of l1_ratio, each cross-validated and scored at its one-standard-error strength.
    chosen = jc.fit_path(FORMULA, data, parts=PARTS, l1_ratio=np.arange(11) / 10, grouped=True)
    lasso = chosen.paths[1.0]
    print("The lasso's held-out KL divergence at one_se, at best, and almost without a penalty:")
    print(lasso.cv[np.isin(lasso.strengths, [lasso.one_se, lasso.best, lasso.strengths[-1]])].to_string(index=False))
    print(f"\nThe search of l1_ratio, which chose {chosen.l1_ratio:g}:\n{chosen.search.to_string()}")

    fit = lasso.fit()
    print(f"\n{fit.penalty} keeps {len(fit.selected)} of {len(fit.params) - 1} terms:")
    print(fit.penalized_params.loc[fit.selected].round(3).to_string(max_rows=16))
    print(f"\n{fit.elasticities('previous')[['part', 'term', 'estimate']].to_string(index=False)}")

    folder.mkdir(parents=True, exist_ok=True)
    lasso.plot().savefig(folder / "penalty_path.png")
    chosen.plot().savefig(folder / "penalty_search.png")
    print(f"\nThe pictures are in {folder}.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output/penalties"))
