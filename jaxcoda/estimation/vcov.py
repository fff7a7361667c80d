"""The kinds of errors, and which of them suit a fit."""

from dataclasses import dataclass
from typing import Any

from jaxcoda.design.long import check_time_order
from jaxcoda.design.problem import Problem
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError, check_count, listing, unknown

VCOVS = ("robust", "classical", "HC0", "HC1", "HC2", "CR2", "HC3", "bootstrap")


@dataclass(frozen=True)
class NeweyWest:
    """Errors that allow for heteroskedasticity and for autocorrelation up to `lags` rows apart.

    Rows must be in time order. It uses Bartlett's weights with no small-sample factor, so 0 lags give "HC0".
    """

    lags: int

    def __post_init__(self) -> None:
        check_count("lags", self.lags, 0)

    def __str__(self) -> str:
        return f"Newey-West, {self.lags} lags"


def with_default_cluster(problem: Problem, cluster: object, vcov: object) -> Problem:
    """A unit's rows are seldom independent, so a panel is clustered unless a textbook formula is named."""
    return problem.clustered_by_first_factor() if takes_default_cluster(cluster, vcov) else problem


def takes_default_cluster(cluster: object, vcov: object) -> bool:
    return cluster is None and (vcov is None or str(vcov).lower() in ("robust", "bootstrap"))


def choose_vcov(spec: Specification, sample: Sample, vcov: Any) -> str | NeweyWest:
    """The covariance to use, if it suits the method."""
    loss = spec.family.loss
    if vcov is None:
        vcov = "robust" if loss.smooth else "bootstrap"
    elif not isinstance(vcov, NeweyWest):
        if str(vcov).lower() not in (names := {name.lower(): name for name in VCOVS}):
            raise unknown("vcov", vcov, [*VCOVS, "NeweyWest(lags)"])
        vcov = names[str(vcov).lower()]
    if not loss.smooth and vcov != "bootstrap":
        raise DataError(
            f"Method {loss.name!r} has no Hessian, so its errors come from the bootstrap. Leave `vcov` out."
        )
    if vcov == "classical" and not loss.assumes_distribution(sample.y):
        raise DataError(
            f"This {loss.name!r} fit assumes no distribution, so it has no classical errors. Leave `vcov` out."
        )
    if sample.strata is not None:
        if vcov not in ("robust", "HC1", "bootstrap"):
            raise DataError(f"With `strata`, `vcov` is 'robust' (the default), 'HC1' or 'bootstrap'; not {vcov!r}.")
        if len(lonely := sample.frame[spec.strata][sample.strata.sampled < 2].unique().tolist()):
            unit = f"cluster of {spec.cluster[0]!r}" if spec.cluster else "row"
            raise DataError(
                f"In column {spec.strata!r}, stratum {listing(map(repr, lonely))} has a single {unit}, which shows no "
                "variance. Merge it with a like stratum. To fit a subgroup, give the other rows a weight of 0."
            )
    if spec.cluster and vcov not in ("robust", "HC0", "HC1", "CR2", "bootstrap"):
        raise DataError(
            f"With `cluster`, `vcov` is 'robust' (the default), 'HC0', 'HC1', 'CR2' or 'bootstrap'; not {vcov!r}."
        )
    if vcov == "CR2" and len(spec.cluster) != 1:
        raise DataError("vcov='CR2' needs one column in `cluster`. For independent rows, use vcov='HC2'.")
    if vcov in ("HC2", "CR2") and (spec.design.by_part is not None or spec.family.nests is not None):
        raise DataError(
            f"vcov={vcov!r} corrects for the leverage of one design that all parts share, which by-part terms and "
            "nests do not have. Use the default, which corrects for theirs too."
        )
    if vcov in ("HC2", "CR2", "HC3") and spec.family.outcome is not None:
        raise DataError(
            f"vcov={vcov!r} corrects for the leverage of least squares, and a {loss.name!r} fit has its own. Use the "
            "default, which corrects for that."
        )
    if isinstance(vcov, NeweyWest) and spec.long is not None:
        check_time_order(sample.frame.index)
    if isinstance(vcov, NeweyWest) and vcov.lags >= sample.n:
        raise DataError(f"NeweyWest needs fewer lags than the {sample.n} rows, not {vcov.lags}.")
    if vcov == "bootstrap" and spec.instrumented:
        raise DataError("The bootstrap takes no instruments. Use the default errors.")
    if vcov == "bootstrap":
        check_one_way(spec)
    return vcov


def check_one_way(spec: Specification) -> None:
    if len(spec.cluster) > 1:
        raise DataError("The bootstrap redraws one kind of cluster. Name one in `cluster`, or use the default errors.")
