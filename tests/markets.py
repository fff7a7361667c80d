"""A simulated market of four brands, as a long table."""

import numpy as np
import pandas as pd
from scipy import special

import jaxcoda as jc

BRANDS, MARKETS, FORMULA = list("abcd"), 60, "units ~ log(price) + deal + income"


def softmax(logits):
    return special.softmax(logits, axis=1)


def wide(lines, column):
    return lines.pivot(index="market", columns="brand", values=column)


def simulated():
    rng, market = np.random.default_rng(5), np.arange(MARKETS).repeat(4)
    price, deal = rng.lognormal(0, 0.3, (MARKETS, 4)), rng.integers(0, 2, (MARKETS, 4))
    income = rng.normal(size=MARKETS)
    utility = -2 * np.log(price) + 0.3 * deal + np.outer(income, [0, 0.2, -0.2, 0.1])
    shocks = np.log(rng.gamma(20, size=(MARKETS, 4))) + 0.25 * rng.normal(size=(MARKETS, 2)).repeat(2, axis=1)
    units = 1 + rng.poisson(400 * softmax(utility + shocks))
    cells = {"brand": BRANDS * MARKETS, "units": units.ravel(), "price": price.ravel(), "deal": deal.ravel()}
    rows = {"income": income[market], "size": rng.uniform(1, 3, MARKETS)[market], "store": market // 4}
    return pd.DataFrame({"market": market, "region": np.where(market < 30, "north", "south"), **cells, **rows})


LINES = simulated()
PRICES, SHARES = wide(LINES, "price").to_numpy(), softmax(np.log(wide(LINES, "units").to_numpy()))


def fit_market(formula=FORMULA, data=LINES, outside=False, **options):
    long = jc.Long("market", "brand", "unavailable", outside)
    by_part = [name for name in ("price", "deal", "shelf") if name in formula]
    return jc.fit(formula, data, long=long, by_part=by_part, **options)


def shared(fit):
    """The coefficients that all the parts share."""
    return fit.tidy().query("part == '(all)'").set_index("term")
