"""What follows from demand: diversion, markups, surplus and willingness to pay; and the effects of unlabeled parts.

All but the last are functions of the `jacfwd` of a row's log shares in its parts' utilities.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxcoda.design.compositions import part_name
from jaxcoda.design.frames import missing_cells, select
from jaxcoda.design.lines import WITHIN
from jaxcoda.design.long import long_parts, pivot, wide_names
from jaxcoda.effects.rows import COLUMNS
from jaxcoda.effects.utilities import Bucket, Demand, Markets, markets
from jaxcoda.errors import DataError, check_level, in_rows, listing, unknown, warn
from jaxcoda.estimation.covariance import Covariance
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference import coefficients
from jaxcoda.inference.delta import Batch, grouped
from jaxcoda.inference.intervals import interval
from jaxcoda.inference.narrowing import model_and_covariance
from jaxcoda.models import Model
from jaxcoda.runtime.parameters import unflatten

MAX_PAIRS = 10_000_000
"""The most pairs of parts that share a row, in one table."""


class Quantity(eqx.Module):
    """A function of a row's `Demand`, and of any further inputs, by its name in `_FUNCTIONS`."""

    demand: Any
    name: str = eqx.field(static=True)

    def __call__(self, model: Model, row: tuple[Any, ...]) -> Array:
        return _FUNCTIONS[self.name](self.demand(model, row[0]), *row[1:])


def _shares(demand: Demand) -> Float[Array, " J"]:
    return jnp.exp(demand.log_shares(demand.utility))


def _substitution(demand: Demand) -> Float[Array, "J J"]:
    """d log s_j / d utility_k."""
    return jnp.where(_shares(demand)[:, None] > 0, jax.jacfwd(demand.log_shares)(demand.utility), 0)


def _elasticities(demand: Demand, logarithmic: Array) -> Float[Array, "J J"]:
    return jnp.where(logarithmic, 1, _shares(demand))[:, None] * _substitution(demand) * demand.slopes


def _diversion(demand: Demand) -> Float[Array, "J J"]:
    gains = _shares(demand)[:, None] * _substitution(demand)
    return -gains / jnp.diagonal(gains)


def _lerner(demand: Demand, owners: Array, prices: Array) -> Float[Array, " J"]:
    """Price j is best where s_j + slope_j sum_k H_jk (p_k - c_k) = 0 over its owner's parts k, for H = ds / d utility.

    H is symmetric. Scaled by the roots of the shares it is near the identity, so conjugate gradients are quick.
    """
    sold = (owners >= 0) & ((shares := _shares(demand)) > 0)
    root, slopes = jnp.sqrt(jnp.where(sold, shares, 1)), jnp.where(sold, demand.slopes, -1)
    together = (owners[:, None] == owners) & sold[:, None] & sold
    matrix = jnp.where(together, root[:, None] * _substitution(demand) / root, jnp.eye(len(sold)))
    return jax.scipy.sparse.linalg.cg(matrix, -root / slopes, tol=1e-13)[0] / root / prices


def _surplus(demand: Demand, priced: Array) -> Float[Array, ""]:
    """The log sum of the utilities less that of the parts without a price, over the utility of money."""
    rest = jax.nn.logsumexp(jnp.where(priced, -jnp.inf, demand.log_shares(demand.utility)))
    return rest / demand.slopes[priced.argmax()]


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "shares": _shares,
    "slopes": lambda demand: demand.slopes,
    "elasticities": _elasticities,
    "own": lambda demand, logarithmic: jnp.diagonal(_elasticities(demand, logarithmic)),
    "diversion": _diversion,
    "lerner": _lerner,
    "surplus": _surplus,
}


class Cells(NamedTuple):
    """A quantity's further `inputs` in a bucket, and which of its entries are `wanted`: by row, part or pair."""

    inputs: tuple[np.ndarray, ...]
    wanted: np.ndarray


def tabulate(
    estimate: Estimate, rows: Markets, name: str, cells: Callable[[Bucket], Cells], average: Any, level: float | None
) -> pd.DataFrame:
    """A quantity by `row`, `part` and `term`, as far as it has those; or each entry's mean over its rows."""
    if not isinstance(average, bool | np.bool_):
        raise DataError(f"`average` is True or False here, not {average!r}.")
    chosen, size, keys, weights = list(map(cells, rows.buckets)), len(rows.names), [], []
    for bucket, (_, wanted) in zip(rows.buckets, chosen, strict=True):
        key = bucket.rows.astype(np.int64) * (not average)
        for axis in range(1, wanted.ndim):
            key = key[..., None] * size + np.expand_dims(bucket.parts, tuple(range(1, axis)))
        keys.append(key[wanted])
        if average:
            weights.append(rows.weights[bucket.rows].repeat(wanted.reshape(len(wanted), -1).sum(axis=1)))
    distinct, _, groups = np.unique(np.concatenate(keys), True, True)  # its stable sort is quick on ordered keys
    mass, batches = np.bincount(groups, np.concatenate(weights)) if average else None, []
    for i, numbers in enumerate(np.split(groups, np.cumsum(list(map(len, keys)))[:-1])):
        bucket, own, weight = rows.buckets[i], chosen[i], None if mass is None else weights[i] / mass[numbers]
        batches.append(Batch(Quantity(rows.demand, name), (bucket.inputs, *own.inputs), own.wanted, numbers, weight))
    model, covariance = model_and_covariance(estimate, rows.held, level is not None)
    values = grouped(batches, len(distinct), model, covariance, check_level(level or 0.95))
    labels = {}
    for column in ("part", "term")[: chosen[0].wanted.ndim - 1][::-1]:
        distinct, part = np.divmod(distinct, size)
        labels[column] = rows.names.astype(str).take(part)
    labels |= {} if average else {"row": rows.labels.to_flat_index().take(distinct)}
    return pd.DataFrame(dict(reversed(labels.items())) | {name: getattr(values, name) for name in COLUMNS}, copy=False)


def pairs(rows: Markets, movers: Callable[[Bucket], np.ndarray]) -> Callable[[Bucket], np.ndarray]:
    """Each part on offer, against each part that moves."""
    if (count := sum(int((b.parts >= 0).sum(axis=1) @ movers(b).sum(axis=1)) for b in rows.buckets)) > MAX_PAIRS:
        raise DataError(
            f"These rows hold {count:,} pairs of parts, and a table is limited to {MAX_PAIRS:,}. Give fewer rows in "
            "`at`; or, for elasticities, ask for own=True."
        )
    return lambda bucket: (bucket.parts >= 0)[:, :, None] & movers(bucket)[:, None]


def diversion(estimate: Estimate, variable: str, at: Any, average: Any, available: Any, level: float) -> pd.DataFrame:
    rows = markets(estimate, at, variable, available=available)
    wanted = pairs(rows, lambda bucket: bucket.lines >= 0)

    def cells(bucket: Bucket) -> Cells:
        return Cells((), wanted(bucket) & ~np.eye(bucket.parts.shape[1], dtype=bool))

    return tabulate(estimate, rows, "diversion", cells, average, level)


def markups(estimate: Estimate, price: str, firm: Any, at: Any, available: Any, level: float) -> pd.DataFrame:
    rows = markets(estimate, at, price, available=available)
    owners, prices = _owners(estimate, rows, firm), rows.values
    _falling_slopes(estimate, rows, price, "a markup")
    for bucket in rows.buckets:
        own, sold = np.where(bucket.lines < 0, -1, owners[bucket.lines]), bucket.lines >= 0
        faults = {
            f"{price!r} is not positive, so there is no Lerner index,": sold & (prices[bucket.lines] <= 0),
            "A part has no owner": sold & (own < 0),
            "One firm owns every part and there is no outside good, so its markup is infinite,": (
                ((own == own.max(axis=1, keepdims=True)) & sold | (bucket.parts < 0)).all(axis=1, keepdims=True)
            ),
        }
        for fault, marked in faults.items():
            if marked.any():
                where = in_rows(rows.labels[bucket.rows[marked.any(axis=1)]])
                raise DataError(f"{fault} {where}. Correct those rows, or leave them out of `at`.")

    def cells(bucket: Bucket) -> Cells:
        sold = bucket.lines >= 0
        return Cells((np.where(sold, owners[bucket.lines], -1), np.where(sold, prices[bucket.lines], 1)), sold)

    table = _over_slope(estimate, tabulate(estimate, rows, "lerner", cells, False, level))
    table.insert(2, "cost", in_order(rows, prices) * (1 - table["estimate"]))
    if negative := int((table["cost"] < 0).sum()):
        warn(
            f"The marginal cost is negative for {negative:,} of {len(table):,} lines: the fitted demand is too "
            f"inelastic for firms that maximize profit. Check the instruments of {price!r}, or add nests."
        )
    return table


def surplus(estimate: Estimate, price: str, at: Any, average: Any, available: Any, level: float) -> pd.DataFrame:
    rows = markets(estimate, at, price, available=available)
    slopes = _falling_slopes(estimate, rows, price, "surplus").groupby("row")["estimate"]
    assert rows.variable is not None
    design, alias = rows.variable.example.design, rows.variable.alias
    curved = any(alias in design.names.used(name) and name != alias for name in design.factors)
    if curved or not np.allclose(slopes.min(), slopes.max(), rtol=1e-9, atol=0):
        raise DataError(
            f"Surplus is in the units of {price!r}, so a unit of it must have one utility throughout a row. Let it "
            "enter as it is, with one coefficient that all parts share."
        )
    nests = estimate.spec.family.nest_numbers
    for bucket in rows.buckets:
        free, priced = (bucket.parts >= 0) & (bucket.lines < 0), bucket.lines >= 0
        mixed = nests is not None and (free @ np.equal.outer(nests, nests) & priced).any()
        if mixed or not free.any(axis=1).all():
            raise DataError(
                "Surplus is measured against an outside good, which every row must offer, in a nest of its own if "
                "there are nests. Fit with Long(..., outside=True)."
            )
    table = tabulate(
        estimate, rows, "surplus", lambda b: Cells((b.lines >= 0,), b.lines.max(axis=1) >= 0), average, level
    )
    return _over_slope(estimate, table)


def willingness_to_pay(estimate: Estimate, price: str, level: float) -> pd.DataFrame:
    design = estimate.spec.design if estimate.lines is None else estimate.lines.spec.design
    tables = [table for table in coefficients.tables(estimate) if list(table.parts) == [coefficients.SHARED]]
    if price not in (terms := [term for table in tables for term in table.terms]):
        raise unknown("price (a coefficient that all parts share)", price, terms)
    blocks = (*design.blocks, *(design.by_part.blocks if design.by_part else ()))
    reads = {b.term: {alias for name, _ in b.factors for alias in design.names.used(name)} for b in blocks}
    if others := [term for term, own in reads.items() if term != price and own & reads.get(price, set())]:
        raise DataError(
            f"{price!r} also enters {listing(others)}, so its coefficient is not the utility of money. Fit with one "
            "term for the price."
        )

    def read(model: Model) -> np.ndarray:
        return np.concatenate([table.read(model)[..., 0] for table in tables], axis=-1)

    values, own, covariance = read(estimate.model), [terms.index(price)], estimate.covariance
    if not values[own] < 0:
        raise _rising(price, "", "willingness to pay")
    found = interval(ratios := -values / values[own], None, None, level := check_level(level))
    if covariance is not None:
        changes = read(unflatten(estimate.model, covariance.directions(jointly=True))) / -values[own]
        varied = changes + ratios * changes[:, own]
        if covariance.draws is not None:
            draws = read(unflatten(estimate.model, covariance.draws))
            found = interval(ratios, np.concatenate([-draws / draws[:, own], varied]), covariance, level)
        else:
            below, above = _fieller(varied, changes[:, own], covariance, level)
            error = covariance.errors(varied).std_error
            found = found._replace(std_error=error, conf_low=ratios - below, conf_high=ratios + above)
    table = pd.DataFrame({"term": terms} | {name: getattr(found, name) for name in COLUMNS})
    return table[~table["term"].isin([price, WITHIN])].reset_index(drop=True)


def _fieller(ratios: np.ndarray, divisor: np.ndarray, covariance: Covariance, level: float) -> np.ndarray:
    """How far below and above -b / a a test accepts b + w a = 0 (Fieller, 1954), by the secant method.

    `ratios` and `divisor` are the changes of -b / a and of a / |a|.
    """
    sides, reach = np.stack([-ratios, ratios], axis=1), np.zeros((2, ratios.shape[1]))
    if interval(-np.ones(1), divisor, covariance, level).conf_high >= 0:
        return reach + np.inf
    step = gap = interval(reach, sides, covariance, level).conf_high
    for _ in range(100):
        if not (moving := np.abs(step) > 1e-6 * (reach := reach + step)).any():
            break
        last, gap = gap, interval(-reach, sides + reach * divisor[:, None], covariance, level).conf_high
        step = np.divide(step * gap, last - gap, out=np.zeros_like(gap), where=moving)
    return reach


def _over_slope(estimate: Estimate, table: pd.DataFrame) -> pd.DataFrame:
    """What divides by the price's slope takes its interval from its reciprocal, which is linear in that slope."""
    if estimate.uncertainty.vcov != "bootstrap":
        for end in ("conf_low", "conf_high"):
            table[end] = table["estimate"] / (2 - table[end] / table["estimate"]).clip(lower=0)
    return table


def _rising(price: str, where: str, what: str) -> DataError:
    return DataError(
        f"Demand does not fall with {price!r}{where}: its coefficient has the wrong sign for {what}. If sellers raise "
        f"prices when demand is high, instrument it: [{price} ~ cost]."
    )


def in_order(rows: Markets, values: np.ndarray) -> np.ndarray:
    """Values by line in the order of a table by row and part."""
    keys = [(b.rows[:, None].astype(np.int64) * len(rows.names) + b.parts)[b.lines >= 0] for b in rows.buckets]
    return values[np.concatenate([b.lines[b.lines >= 0] for b in rows.buckets])[np.argsort(np.concatenate(keys))]]


def _falling_slopes(estimate: Estimate, rows: Markets, price: str, what: str) -> pd.DataFrame:
    """Each line's utility of a unit of the price, if demand falls with it everywhere."""
    slopes = tabulate(estimate, rows, "slopes", lambda bucket: Cells((), bucket.lines >= 0), False, None)
    if len(rising := slopes[~(slopes["estimate"] < 0)]):
        raise _rising(price, f" for {rising['part'].iloc[0]!r} {in_rows(rising['row'].unique())}", what)
    if (lambdas := coefficients.dissimilarity(estimate).estimate.min(initial=1)) <= 0:
        raise DataError(f"Lambda is {lambdas:.3g}, and {what} needs it above 0. Use other nests, or none.")
    return slopes


def _owners(estimate: Estimate, rows: Markets, firm: Any) -> np.ndarray:
    """A number for each line's owner, or -1."""
    long = estimate.spec.long if estimate.lines is None else estimate.lines.long
    if isinstance(firm, pd.Series) and firm.index.name is None and pd.api.types.is_integer_dtype(firm.index):
        raise DataError("`firm` may be numbered by line or by part. Name a column of `at`, or give a dict by part.")
    if isinstance(firm, Mapping | pd.Series) or (long is not None and isinstance(firm, str) and firm == long.part):
        named = pd.Series(rows.names, rows.names) if isinstance(firm, str) else pd.Series(firm).rename(part_name)
        by_part, owners = pd.factorize(named.reindex(rows.names))[0], np.full(len(rows.values) + 1, -1)
        for bucket in rows.buckets:
            owners[bucket.lines] = by_part[bucket.parts]
        return owners[:-1]
    if long is None or not isinstance(firm, str) or firm not in rows.table:
        raise DataError(
            f"`firm` maps each part to its owner, or names a column of a long table, and these rows have no column "
            f"{firm!r}. A fit may keep only the columns that it uses: give the table as at=data."
        )
    cells = select(rows.table, [firm])
    if estimate.lines is None:
        wide = pivot(long, rows.table, long_parts(long, rows.table), [firm], [])
        cells = wide.loc[rows.labels].reindex(columns=wide_names(firm, list(rows.names)))
    return np.where(missing_cells(cells).T.ravel(), -1, pd.factorize(cells.to_numpy(object).ravel())[0])
