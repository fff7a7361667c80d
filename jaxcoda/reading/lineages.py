"""One rank of a table whose parts are lineages, such as k__Bacteria|p__Firmicutes|c__Bacilli."""

import collections
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxcoda.design.subtotals import NEXT_RANK, check_one_rank, descendants, holds
from jaxcoda.errors import DataError, listing, unknown, warn

_RANKS = ("domain", "kingdom", "phylum", "class", "order", "family", "genus", "species")
PREFIXES = {rank: f"{rank[0]}__" for rank in _RANKS} | {"strain": "t__"}
_NAMELESS = re.compile(r"(\w*__)?")


def at_rank(amounts: pd.DataFrame, rank: str, taxonomy: Sequence[str] | None = None) -> pd.DataFrame:
    """The amounts (samples x parts) of each taxon of a rank, which is a name or a depth counted from 1.

    The lineages are the column names, or else their `taxonomy`. In a table of every rank, a lineage holds those that
    continue it, and gives its own amount. In any other table they are added up, and the unclassified make parts too.
    """
    names, values = list(amounts.columns if taxonomy is None else taxonomy), amounts.to_numpy(float, na_value=np.nan).T
    if len(negative := amounts.columns[(values < 0).any(axis=1)]):
        raise DataError(f"The parts {listing(map(repr, negative))} have negative amounts, which cannot be added up.")
    lineages = [[step.strip() for step in NEXT_RANK.split(name.strip('"')) if step.strip()] for name in names]
    depths = _depths(lineages, rank.strip().lower())
    kept = np.ones(len(names), bool)
    below = descendants(names) if taxonomy is None else {}
    if below and all(holds(values[whole], values[held]) for whole, held in below.items()):
        tops, kept = kept, np.array(depths, bool)
        for whole, held in below.items():
            tops[held] = False
            kept[held] &= not depths[whole]
        totals = values[tops].sum(axis=0)
        lost = np.nan_to_num(totals - values[kept].sum(axis=0)) / np.where(totals > 0, totals, 1)
        if round(lost.max(), 3) > 0:
            warn(f"What is not classified to rank {rank} is left out: up to {lost.max():.1%} of a sample.")
    elif below:
        check_one_rank(values, names)
    taxa = [_taxon(lineages[i], depths[i]) for i in np.flatnonzero(kept)]
    positions = {taxon: j for j, taxon in enumerate(dict.fromkeys(taxa))}
    sums = np.zeros((len(positions), len(amounts)))
    np.add.at(sums, [positions[taxon] for taxon in taxa], values[kept])
    return pd.DataFrame(sums.T, amounts.index, _short_names(list(positions)))


def _depths(lineages: list[list[str]], rank: str) -> list[int]:
    """How many steps of each lineage lead to the rank; 0 where it does not get there."""
    if rank.isdecimal():
        depths = [int(rank) * (len(steps) >= int(rank)) for steps in lineages]
    elif rank in PREFIXES:
        depths = [next((i for i, s in enumerate(steps, 1) if s.startswith(PREFIXES[rank])), 0) for steps in lineages]
    else:
        raise unknown("rank", rank, PREFIXES)
    if not any(depths):
        longest = max(lineages, key=len)
        raise DataError(
            f"No part's lineage has the rank {rank}: the longest is {';'.join(longest)!r}. Lineages "
            "are the parts' names, or a column called taxonomy. Where their steps have no prefixes such as g__, give "
            "the rank as a number of steps: --rank 6."
        )
    return depths


def _taxon(steps: list[str], depth: int) -> tuple[str, ...]:
    """A lineage down to the rank; or as far as it has names, and then 'unclassified'."""
    if depth and not _NAMELESS.fullmatch(steps[depth - 1]):
        return tuple(steps[:depth])
    return (*(step for step in steps[: depth or None] if not _NAMELESS.fullmatch(step)), "unclassified")


def _short_names(taxa: list[tuple[str, ...]]) -> list[str]:
    """Each taxon's last name, or its whole lineage where others end in the same name."""
    short = [";".join(taxon[-2 if taxon[-1] == "unclassified" else -1 :]) for taxon in taxa]
    counts = collections.Counter(short)
    return [name if counts[name] == 1 else ";".join(taxon) for name, taxon in zip(short, taxa, strict=True)]
