"""Real tables, most from Alenazi's Table 5 with their models, for benchmarks that are given a folder of CSV files."""

from pathlib import Path

import formulaic
import numpy as np
import pandas as pd

import jaxcoda as jc

MODELS = {
    "arctic_lake": ("sand:clay", "log(depth)"),
    "bayesite": ("A:D", "press + perm"),
    "boxite": ("A:E", "depth"),
    "cars": ("SA:SE", "expend + sent + FBCF + PAC + PIB + price + rates + month"),
    "coxite": ("A:E", "depth + porosity"),
    "firework": ("a:e", "brillance + vorticity"),
    "fish": ("Hw:Hl", "log(Mass)"),
    "foraminifers": ("neogl_atl:glob_triloba", "log(code)"),
    "gemas": ("sand:LOI", "MeanTemp + AnnPrec"),
    "glacial": ("redsandstone:crystalline", "misc + Count"),
    "party_ranks": ("p1:p9", "log(magnitude)"),
}
"""For NAME.csv: the first and last column of the response, and the covariates."""
METALS = ["Al", "Ba", "Ca", "Co", "Cr", "Cu", "Fe", "Mg", "Mn", "Na", "Ni", "P", "Pb", "Sr", "Ti", "V", "Zn"]
"""The elements of kola.csv that were detected in every soil."""


def load(name: str, folder: Path | None) -> tuple[pd.DataFrame, list[str], str] | None:
    """A table's complete rows, its parts and its covariates; `None` if it is neither in the folder nor bundled."""
    if folder is not None and (folder / f"{name}.csv").exists():
        data = pd.read_csv(folder / f"{name}.csv").dropna()
    elif name in jc.datasets.names():
        data = jc.datasets.load(name)
    else:
        return None
    (first, last), right = MODELS[name][0].split(":"), MODELS[name][1]
    return data, list(data.loc[:, first:last].columns), right


def read(file: str, folder: Path | None) -> pd.DataFrame:
    if folder is None:
        raise FileNotFoundError(f"{file} needs a folder of tables.")
    return pd.read_csv(folder / file)


def throat(folder: Path | None, least: int) -> pd.DataFrame:
    """Charlson and others' throat samples (from R's GUniFrac), with the taxa that occur in at least `least` of them."""
    data = read("throat.csv", folder)
    counts = data.filter(like="otu_")
    return pd.concat([data.smoker, counts.loc[:, (counts > 0).sum() >= least]], axis=1)


def arrays(name: str, folder: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Closed shares, and covariates without an intercept."""
    if (table := load(name, folder)) is None:
        raise FileNotFoundError(f"There is no {name}.csv.")
    data, parts, right = table
    y = np.ascontiguousarray(data[parts], float)
    return y / y.sum(axis=1, keepdims=True), np.ascontiguousarray(formulaic.model_matrix(f"0 + {right}", data), float)
