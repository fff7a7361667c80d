"""False discoveries and power of `changed_parts` on real sparse counts.

    python benchmarks/counts.py FOLDER [--replicates 200] [--methods METHOD ...] [--write]

FOLDER holds throat.csv (Charlson and others; from R's GUniFrac), of which the taxa seen in six samples or more are
used. Each replicate shuffles the labels, so that no taxon differs. Reads are then removed at random, which leaves
counts that a sequencer could have given: from every taxon in one group, for unequal depth; or from ten of the 50 most
prevalent taxa, five in each group, for a true change. A discovery is a q-value under 0.05.
"""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tables
from common import explain, markdown, publish

import jaxcoda as jc

METHODS: dict[str, dict[str, Any]] = {
    "kl": {},
    "logratio": {"zeros": jc.ZeroReplacement(value=0.5, method="simple")},
    "dirichlet_multinomial": {},
}
SCENARIOS = {
    "Shuffled labels": {},
    "Shuffled labels, one group at a fifth of the depth": {"depth": 0.2},
    "Ten taxa changed threefold": {"fold": 3},
    "Ten taxa changed tenfold": {"fold": 10},
}


def draw(data: pd.DataFrame, seed: int, depth: float = 1, fold: float = 1) -> tuple[pd.DataFrame, list[str]]:
    """A table, and the taxa that truly differ in it."""
    rng, counts = np.random.default_rng(seed), data.filter(like="otu_")
    group = rng.permutation(data.smoker.to_numpy())
    kept = np.outer(np.where(group == 1, depth, 1.0), np.ones(counts.shape[1]))
    changed = rng.choice(np.argsort(-(counts > 0).sum().to_numpy(), kind="stable")[:50], 10, replace=False)
    kept[:, changed] /= np.where(group[:, None] == np.arange(10) % 2, fold, 1)
    thinned = pd.DataFrame(rng.binomial(counts, kept), columns=counts.columns)
    table = pd.concat([thinned.loc[:, thinned.any()], pd.Series(group, name="group")], axis=1)
    return table, list(counts.columns[changed]) if fold != 1 else []


def score(found: pd.DataFrame, changed: list[str]) -> dict[str, float]:
    true, discovered = found.part.isin(changed), found.q_value < 0.05
    scores = {
        "false-discovery rate": (discovered & ~true).sum() / max(discovered.sum(), 1),
        "unchanged taxa with p < 0.05": (found.p_value[~true] < 0.05).mean(),
    }
    return scores | ({"power": (discovered & true).sum() / len(changed)} if changed else {})


def measure(data: pd.DataFrame, scenario: str, method: str, replicates: int) -> pd.Series:
    """Mean percentages over the replicates that could be fitted, and the share that could not."""
    scores, reason = [], ""
    for seed in range(replicates):
        table, changed = draw(data, seed, **SCENARIOS[scenario])
        try:
            fit = jc.fit("taxa ~ group", table, parts={"taxa": "otu_*"}, method=method, **METHODS[method])
            scores.append(score(fit.changed_parts("group"), changed))
        except (jc.DataError, jc.ConvergenceError) as error:
            reason = explain(error)
    result = 100 * pd.DataFrame(scores).mean().astype(float)
    if reason:
        result["fits that failed"] = 100 * (1 - len(scores) / replicates)
    print(f"{scenario}, {method}: {result.round(1).to_dict()} {reason}", file=sys.stderr)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--write", action="store_true", help="update docs/counts.md")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    data, blocks = tables.throat(options.folder, least=6), []
    for scenario in SCENARIOS:
        results = {method: measure(data, scenario, method, options.replicates) for method in options.methods}
        block = pd.concat(results, axis=1).map("{:.1f}".format, na_action="ignore").fillna("")
        block = block.reset_index(names="Percent")
        block.insert(0, "Data", [scenario] + [""] * (len(block) - 1))
        blocks.append(block)
    note = (
        f"{len(data)} samples, {data.shape[1] - 1} taxa and {options.replicates} replicates. "
        "`logratio` replaces each zero by 0.5 reads."
    )
    publish("counts.md", "discoveries", f"{markdown(pd.concat(blocks), aligned=True)}\n\n{note}", options.write)


if __name__ == "__main__":
    main()
