"""scikit-learn estimators over the same core: `CompositionalRegressor` and `LogRatioTransformer`."""

import inspect
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import rel_entr
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, RegressorMixin, TransformerMixin
from sklearn.metrics import r2_score
from sklearn.utils import validation

from jaxcoda.api.regression import fit
from jaxcoda.design.compositions import check_amounts, coordinates
from jaxcoda.design.problem import prepare
from jaxcoda.errors import DataError, unknown
from jaxcoda.estimation.concordance import concordance
from jaxcoda.losses import find_loss
from jaxcoda.penalties import ElasticNet
from jaxcoda.runtime.rows import Rows
from jaxcoda.transforms import coordinates as tables
from jaxcoda.transforms.replacement import ZeroReplacement

__all__ = ["CompositionalRegressor", "LogRatioTransformer"]


class CompositionalRegressor(RegressorMixin, BaseEstimator):
    """`jaxcoda.fit` as a regressor: `y` has a column for each part, in any units, and `predict` gives shares.

    A `y` of one column is a scalar response, which is fitted by least squares, "logistic" or "poisson". Under "cox" its
    columns are those of `Surv`: any entry, the time, and the event.

    Args:
        method: As in `jaxcoda.fit`: a name such as "js", or an object with options. The default is "kl".
        penalty: `Lasso`, `Ridge` or `ElasticNet`.
        zeros: A `ZeroReplacement`, for methods that take the logarithm of `y`.
        max_steps: The most steps of the solver.

    Attributes:
        coef_: The slopes in clr space, parts x features.
        intercept_: The intercepts in clr space, one for each part.
        parts_: The names of the parts: the columns of `y`, or `y0`, `y1`, ...
        result_: The `Fit`, with its summary, tests and elasticities. It holds the training rows.

    >>> model = CompositionalRegressor().fit([[0], [1], [2], [4]], [[1, 4], [2, 4], [4, 1], [3, 2]])
    >>> model.predict([[3]]).round(2).tolist()
    [[0.63, 0.37]]
    """

    def __init__(
        self,
        method: Any = None,
        penalty: Any = None,
        *,
        zeros: ZeroReplacement | None = None,
        max_steps: int | None = None,
    ) -> None:
        self.method = method
        self.penalty = penalty
        self.zeros = zeros
        self.max_steps = max_steps

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Those of the penalty are named as in `penalty__strength`, and give a new penalty."""
        inner = {name.removeprefix("penalty__"): params.pop(name) for name in [*params] if name.startswith("penalty__")}
        super().set_params(**params)
        if inner:
            if not isinstance(self.penalty, ElasticNet):
                raise DataError(f"`penalty__{min(inner)}` needs a penalty such as Lasso(0.1), not {self.penalty!r}.")
            kind = type(self.penalty)
            current = {name: getattr(self.penalty, name) for name in inspect.signature(kind).parameters}
            for name in inner.keys() - current.keys():
                raise unknown(f"parameter of {kind.__name__}", name, current)
            self.penalty = kind(**current | inner)
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. Weights may be on any scale, and a weight of 0 drops its row."""
        labels = _labels(y)
        X, y = validation.validate_data(
            self, X, y, dtype=np.float64, multi_output=True, y_numeric=True, ensure_min_samples=2
        )
        weights = _weights(sample_weight, len(X))
        targets, features = np.asarray(y, float).reshape(len(y), -1), _feature_names(self)
        self.parts_ = np.array(labels or [f"y{j}" for j in range(targets.shape[1])], object)
        parts = [_unused(name, features) for name in self.parts_]
        response, weight = (_unused(name, [*features, *parts]) for name in ("y", "weight"))
        scalar, censored = len(parts) == 1, not find_loss(self.method, outcomes=True).separable
        data = pd.DataFrame(np.hstack([X, targets]), columns=[*features, *([response] if scalar else parts)])
        self.result_ = fit(
            f"{_surv(parts) if censored else response} ~ .",
            data if sample_weight is None else data.assign(**{weight: weights}),
            parts=None if scalar or censored else {response: parts},
            method=self.method,
            weights=None if sample_weight is None else weight,
            zeros=_by_part(self.zeros),
            penalty=self.penalty,
            max_steps=self.max_steps,
        )
        params = self.result_.params.to_numpy()
        params = np.r_[0.0, params[:, 0]] if censored else params[:, 0] if y.ndim == 1 else params
        self.intercept_, self.coef_ = params[0].copy(), params[1:].T.copy()
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The shares, rows x parts. Each row sums to 1. For an outcome: the risk, count or relative hazard."""
        validation.check_is_fitted(self, "result_")
        X = validation.validate_data(self, X, dtype=np.float64, reset=False)
        predicted = self.result_.predict(pd.DataFrame(X, columns=_feature_names(self))).to_numpy(copy=True)
        return predicted.reshape(len(X), *np.shape(self.intercept_))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """1 - KL(y, predicted) / KL(y, mean shares), over closed rows; the usual R-squared for a scalar response.

        It is 1 for exact predictions and 0 for the mean shares of `y`, allows zeros, and does not depend on `method`,
        so that a search can compare methods by it. Under "cox" it is the concordance.
        """
        predicted, labels = self.predict(X), _labels(y)
        if labels != list(self.parts_) and sorted(labels) == sorted(self.parts_):
            y = np.asarray(y)[:, [labels.index(part) for part in self.parts_]]
        if (outcome := self.result_.estimate.spec.family.outcome) is not None and not outcome.separable:
            table = pd.DataFrame(validation.check_array(y, dtype=np.float64, input_name="y")).add_prefix("y")
            table = table.assign(weight=_weights(sample_weight, len(table)))
            sample = prepare(f"{_surv(list(table)[:-1])} ~ 1", table, weights="weight").sample
            return concordance(Rows(None, sample.y, sample.weights, risk=sample.risk), predicted[sample.kept])
        if len(self.parts_) == 1:
            return float(r2_score(y, predicted, sample_weight=sample_weight))
        y = validation.check_array(y, dtype=np.float64, input_name="y")
        if y.shape != predicted.shape:
            raise DataError(f"`y` has shape {y.shape}, and the predictions have {predicted.shape}.")
        weights = _weights(sample_weight, len(y))
        check_amounts(y.T, list(self.parts_), pd.RangeIndex(len(y)))
        shares, predicted, weights = (a[weights > 0] for a in (y / y.sum(axis=1, keepdims=True), predicted, weights))
        mean = np.average(shares, axis=0, weights=weights)
        left, whole = (np.average(rel_entr(shares, m).sum(axis=1), weights=weights) for m in (predicted, mean))
        # Where y does not vary there is nothing to explain: 1 for a perfect prediction and else 0, as r2_score has it.
        return float(1 - left / whole) if whole > 1e-14 else float(left < 1e-14)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.target_tags.positive_only = True
        return tags


class LogRatioTransformer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Log-ratio coordinates of the columns of `X`, which are the parts of one composition.

    Args:
        kind: "ilr" (the default), "alr" or "clr". The clr columns sum to 0, so a model needs a penalty to use them.
        reference: For "alr", the name or position of the denominator; by default the last part.
        basis: For "ilr", a D x (D - 1) basis; by default Helmert's.
        zeros: A `ZeroReplacement`, in the units of `X`. Without it a zero is an error.

    >>> LogRatioTransformer("alr").fit_transform([[1, 2, 2]]).round(3).tolist()
    [[-0.693, 0.0]]
    """

    def __init__(
        self,
        kind: str = "ilr",
        *,
        reference: str | int | None = None,
        basis: Any = None,
        zeros: ZeroReplacement | None = None,
    ) -> None:
        self.kind = kind
        self.reference = reference
        self.basis = basis
        self.zeros = zeros

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check the parts, and note their names. Nothing is learned from the values."""
        if self.kind not in ("ilr", "alr", "clr"):
            raise unknown("kind", self.kind, ("ilr", "alr", "clr"))
        for name, kind in (("reference", "alr"), ("basis", "ilr")):
            if getattr(self, name) is not None and self.kind != kind:
                raise DataError(f"`{name}` applies only to kind={kind!r}.")
        if not isinstance(_by_part(self.zeros), ZeroReplacement | None):
            raise DataError(f"`zeros` is a ZeroReplacement(value=...), not {self.zeros!r}.")
        self._parts(X, reset=True)
        self._coordinates(_feature_names(self))
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The coordinates: D columns for "clr", and D - 1 otherwise."""
        validation.check_is_fitted(self)
        parts = self._parts(X, reset=False)
        if (rule := self.zeros) is not None:
            parts = tables.replace_zeros(parts, value=rule.value, delta=rule.delta, method=rule.method)
        return tables.clr(parts).to_numpy() @ self._coordinates(list(parts))[1].T

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The shares that have these coordinates. The totals are not recovered."""
        validation.check_is_fitted(self)
        X = validation.check_array(X, dtype=np.float64)
        parts = _feature_names(self)
        names, matrix = self._coordinates(parts)
        if X.shape[1] != len(names):
            raise DataError(f"There are {len(names)} coordinates, and `X` has {X.shape[1]} columns.")
        return tables.clr_inv(pd.DataFrame(X @ np.linalg.pinv(matrix).T, columns=parts)).to_numpy(copy=True)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """`ilr1`, `ilr2`, ... (or the columns of a labeled basis); otherwise `alr_` or `clr_` and the part's name."""
        validation.check_is_fitted(self)
        names = self._coordinates(list(super().get_feature_names_out(input_features)))[0]
        return np.array(names if self.kind == "ilr" else [f"{self.kind}_{name}" for name in names], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags

    def _parts(self, X: Any, reset: bool) -> pd.DataFrame:
        X = validation.validate_data(
            self, X, dtype=np.float64, reset=reset, ensure_min_features=2 if reset else 1, ensure_non_negative=True
        )
        return pd.DataFrame(X, columns=_feature_names(self))

    def _coordinates(self, parts: list[str]) -> tuple[list[str], np.ndarray]:
        """The coordinates' names, and the matrix (coordinates x parts) that makes them from the clr."""
        reference = self.reference
        if isinstance(reference, int | np.integer) and -len(parts) <= reference < len(parts):
            reference = parts[reference]
        names, matrix = coordinates(parts, self.kind, reference, self.basis)
        return names, np.asarray(matrix).T


def _surv(columns: list[str]) -> str:
    return f"Surv({', '.join(f'`{name}`' for name in columns)})"


def _labels(y: Any) -> list[str]:
    """The names of a pandas, Polars or Arrow table's columns."""
    return [str(name) for name in (y.schema.names if hasattr(type(y), "column_names") else getattr(y, "columns", ()))]


def _by_part(zeros: Any) -> Any:
    """The rule, unless it would have to find its rows by labels, which scikit-learn drops."""
    if np.ndim(getattr(zeros, "size", 0)) == 2:
        raise DataError(
            "Rows have no labels here, so `zeros` cannot be by cell. Use jc.replace_zeros or jc.impute first."
        )
    return zeros


def _feature_names(estimator: Any) -> list[str]:
    return list(getattr(estimator, "feature_names_in_", [f"x{j}" for j in range(estimator.n_features_in_)]))


def _weights(given: Any, rows: int) -> np.ndarray:
    """One weight for each row, from none, one for all, or one each."""
    if given is None or np.isscalar(given):
        given = np.full(rows, 1.0 if given is None else given)
    weights = validation.check_array(
        given, ensure_2d=False, dtype=np.float64, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape != (rows,):
        raise DataError(f"`sample_weight` has shape {weights.shape}, and there are {rows} rows.")
    if not weights.any():
        raise DataError("Every weight in `sample_weight` is zero.")
    return weights


def _unused(name: str, taken: list[str]) -> str:
    while name in taken:
        name += "_"
    return name
