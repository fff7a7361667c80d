"""How well a linear predictor ranks the rows: Harrell's concordance, which without times is the AUC."""

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.runtime.rows import Rows


def concordance(rows: Rows, eta: Float[np.ndarray, " n"], groups: Int[np.ndarray, " n"] | int = 0) -> float:
    """Of the pairs within groups in which one row has the event first, the fraction where its eta is the higher.

    A pair counts by the product of its weights, and a tie in eta as a half. The time taken is of order n log n.
    """
    y, w, n = rows.y[0], rows.weights, len(eta)
    if rows.risk is None:
        time, start, stop, controls = np.zeros(n, int), np.zeros(n, int), np.ones(n, int), w * (1 - y)
    else:  # an event is no control for those that are tied with it
        time, start, stop, controls = rows.risk[0], rows.risk[0] + (y > 0), np.full(n, rows.risk[0].max() + 1), w
        stop = rows.risk[2] if len(rows.risk) > 2 else stop
    time, start, stop = (a + np.int64(groups) * (stop.max() + 1) for a in (time, start, stop))
    ranks, cases = np.unique(eta, return_inverse=True)[1], y > 0

    # In order of time, a control's weight is added and later taken away, and each case meets those that are there.
    kept = (start < stop) & (controls > 0)
    ending = kept & (stop <= time[cases].max(initial=0))
    order = np.argsort(np.concatenate([start[kept], stop[ending], time[cases]]), stable=True)
    ranks = np.concatenate([ranks[kept], ranks[ending], ranks[cases]])[order]
    changes = np.concatenate([controls[kept], -controls[ending], np.zeros(cases.sum())])[order]
    asking = np.concatenate([np.zeros(kept.sum() + ending.sum()), (w * y)[cases]])[order]

    def met(changes: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """The running sum within each run of equal keys."""
        sums, starts = np.cumsum(changes), np.flatnonzero(np.diff(keys, prepend=-1))
        return sums - np.repeat((sums - changes)[starts], np.diff(starts, append=len(keys)))

    pairs, below = asking @ np.cumsum(changes), 0.0
    # A lower rank first differs from a higher in a bit that is 0. Ranks that agree in the bits above are kept together.
    for bit in reversed(range(int(ranks.max(initial=0)).bit_length())):
        high = (ranks >> bit & 1).astype(bool)
        below += (asking * high) @ met(changes * ~high, ranks >> bit + 1)
        order = np.argsort(high, stable=True)
        ranks, changes, asking = ranks[order], changes[order], asking[order]
    return float((below + asking @ met(changes, ranks) / 2) / pairs) if pairs > 1e-9 * w.min() ** 2 else np.nan
