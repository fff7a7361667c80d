"""From typed options to the arguments of `jaxcoda.fit`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jaxcoda as jc
from jaxcoda.cli.options import assignments, parse_parts, split_list, whole_numbers
from jaxcoda.errors import DataError, listing, warn
from jaxcoda.reading import Options, Table, Wanted
from jaxcoda.reading.joining import read_files
from jaxcoda.reading.request import DECIMAL_MARKS, loose


@dataclass(frozen=True)
class ModelOptions:
    """The options that `fit` and `compare` share, as they were typed."""

    file: Path
    formula: str
    parts: list[str] | None
    parts_in_rows: str | None
    samples: str | None
    covariates: Path | None
    rank: str | None
    pool_rare: float | None
    precision: str | None
    weights: str | None
    frequencies: str | None
    strata: str | None
    cluster: list[str] | None
    by_part: list[str] | None
    row: list[str] | None
    part: str | None
    absent: str | None
    outside: bool
    zero_value: list[str] | None
    zero_delta: list[str] | None
    zero_method: str | None
    available: str | None
    nest: list[str] | None
    between: str | None
    sequential: bool
    sheet: str | None
    decimal: str | None
    encoding: str | None
    missing: list[str] | None
    below_limit: float | None
    skip_rows: str | None
    keep_totals: bool
    unlabeled: bool = False
    seed: int | None = None

    @classmethod
    def of(cls, typed: dict[str, Any]) -> "ModelOptions":
        """The shared options among a command's arguments."""
        return cls(**{name: typed[name] for name in cls.__dataclass_fields__ if name in typed})

    @property
    def reading(self) -> Options:
        typed = (self.sheet, self.decimal, self.encoding, self.missing, self.below_limit, self.skip_rows)
        return replace(file_options(*typed, self.keep_totals), rank=self.rank, samples=self.samples)

    def read(self, label: str | None = None) -> Table:
        """The file's table; with `label`, the name of one more column of labels."""
        if "~" not in self.formula:
            raise DataError(f"A formula reads 'response ~ covariates', in quotation marks; not {self.formula!r}.")
        given = {} if self._long() else self._by_part()
        wide = {name: list(own.values()) if isinstance(own, dict) else own for name, own in given.items()}
        nests = self.nest or () if self.unlabeled else ()
        request = Wanted(
            formulas=[text for text in (self.formula, self.precision, self.between) if text],
            parts=parse_parts(self.parts) | {f"--by-part {name}": columns for name, columns in wide.items()},
            columns=[name for name in (self.weights, self.frequencies) if name],
            labels=[
                name
                for name in (*(self.cluster or ()), self.strata, *(self.row or ()), self.part, label, *nests)
                if name
            ],
        )
        table = read_files(self.file, request, self.reading, self.covariates, self.parts_in_rows)
        if self.part:
            names = table.frame[self.part].dropna().drop_duplicates().astype(str)
            if len(alike := names[names.map(loose).str.rstrip(".").duplicated(keep=False)]):
                raise DataError(f"Column {self.part!r} has the parts {listing(map(repr, alike))}. Spell each one way.")
        return table if self.pool_rare is None else self._pooled(table, self.pool_rare)

    def arguments(self, table: Table) -> dict[str, Any]:
        """The keywords that `fit` and `compare_methods` have in common."""
        return {
            "parts": {name: own for name, own in table.parts.items() if not name.startswith("--by-part ")},
            "by_part": self._by_part(),
            "long": self._long(),
            "weights": self.weights,
            "frequencies": self.frequencies,
            "cluster": self.cluster,
            "strata": self.strata,
            "zeros": self._zeros() or (jc.BelowLimit(seed=self.seed or 0) if table.censored else None),
            "available": self.available and str(self.available),
            "nests": self._nests(),
        }

    def by_row(self, table: Table, column: str) -> Any:
        """A column's value in each row, which in a long table has several lines."""
        from jaxcoda.design.long import long_parts, pivot

        long, frame = self._long(), table.frame
        return (frame if long is None else pivot(long, frame, long_parts(long, frame), [], [column]))[column]

    def methods(self, names: list[str | None], total: bool = False) -> list[Any]:
        """The methods by these names, with the precision's formula and the total wherever they apply."""
        from jaxcoda.losses import find_loss

        methods: list[Any] = [name and find_loss(name, outcomes=True) for name in names]
        if self.precision is not None:
            if not any(isinstance(method, jc.Dirichlet) for method in methods):
                raise DataError("--precision needs the method dirichlet, zadr or dirichlet_multinomial.")
            methods = [type(m)(precision=self.precision) if isinstance(m, jc.Dirichlet) else m for m in methods]
        if total and not isinstance(methods[0], jc.LogRatio):
            raise DataError("--total needs --method logratio.")
        return [jc.LogRatio(total=True)] if total else methods

    def _pooled(self, table: Table, prevalence: float) -> Table:
        """The table with the response's rare parts as one."""
        if (name := self.formula.partition("~")[0].strip(" `")) not in table.parts:
            raise DataError("--pool-rare needs a name from --parts or --parts-in-rows on the left of the formula.")
        frame = jc.pool_rare(table.frame, table.parts[name], prevalence)
        others = set(table.frame) - set(table.parts[name])
        parts = table.parts | {name: [own for own in frame if own not in others]}
        pooled = tuple(own for own in table.parts[name] if own not in frame or own == "rare")
        return replace(table, frame=frame, parts=parts, pooled=pooled)

    def _long(self) -> Any:
        if not (self.row or self.part or self.absent or self.outside or self.unlabeled):
            return None
        if not (self.row and self.part) or self.parts_in_rows:
            raise DataError("A long table needs both --row COLUMN and --part COLUMN, and takes no --parts-in-rows.")
        return jc.Long(self.row, self.part, self.absent and str(self.absent), self.outside, self.unlabeled)  # type: ignore[arg-type]

    def _by_part(self) -> Any:
        """A long table's columns; or in a wide one each variable's pattern, columns, or columns by part."""
        if self.row:
            return [name for text in self.by_part or () for name in split_list(text)]
        if bare := [text for text in self.by_part or () if "=" not in text]:
            raise DataError(f"--by-part {bare[0]} needs its columns ('price=price_*'), or else --row and --part.")
        found: dict[str, Any] = parse_parts(self.by_part, "--by-part")
        paired = [name for name, own in found.items() if all("=" in item for item in own)]
        return found | {name: assignments(f"--by-part {name}", found[name]) for name in paired}

    def _zeros(self) -> Any:
        rules: dict[str, Any] = {}
        for kind, given in (("value", self.zero_value), ("delta", self.zero_delta)):
            for text in given or ():
                name, _, size = (piece.strip() for piece in text.rpartition("="))
                if name in rules or (rules and not (name and all(rules))):
                    raise DataError("Give one --zero-value or --zero-delta, or one for each composition: NAME=0.5.")
                try:
                    rule: dict[str, Any] = {kind: float(size)}
                except ValueError:
                    raise DataError(f"--zero-{kind} takes a number such as 0.5, or NAME=0.5; not {text!r}.") from None
                rules[name] = jc.ZeroReplacement(**rule, method=self.zero_method or "multiplicative")
        if self.zero_method and not rules:
            raise DataError("--zero-method needs --zero-value or --zero-delta.")
        return rules.get("", rules or None)

    def _nests(self) -> Any:
        if self.unlabeled and len(self.nest or ()) == 1 and not (self.between or self.sequential):
            return (self.nest or [])[0]
        groups = {name: split_list(text) for name, text in assignments("--nest", self.nest).items()}
        if not groups and (self.between or self.sequential):
            raise DataError("--between and --sequential need nests. Give each with --nest NAME=A,B.")
        return jc.Nests(groups, self.between, self.sequential) if groups else None


def file_options(
    sheet: str | None,
    decimal: str | None,
    encoding: str | None,
    missing: list[str] | None,
    below_limit: float | None,
    skip_rows: str | None,
    keep_totals: bool,
) -> Options:
    """What the user says about a file, from the options as they were typed."""
    mark = None if decimal is None else DECIMAL_MARKS[decimal]
    skipped = frozenset(whole_numbers("--skip-rows", skip_rows or ""))
    return Options(sheet, mark, encoding, [text.strip() for text in missing or ()], skipped, keep_totals, below_limit)


def choose_vcov(vcov: str | None, lags: int | None) -> Any:
    """The covariance that `--vcov` and `--lags` ask for."""
    newey_west = vcov is not None and vcov.lower().replace("-", "") == "neweywest"
    if newey_west and lags is None:
        raise DataError("--vcov newey-west needs --lags.")
    if lags is not None and vcov is not None and not newey_west:
        raise DataError(f"--lags gives Newey-West errors. Leave out --vcov {vcov}.")
    return vcov if lags is None else jc.NeweyWest(lags)


def choose_penalty(
    name: str | None, strength: float | None, l1_ratio: float | None, grouped: bool, reference: str | None
) -> Any:
    """The penalty that `--penalty` and its options ask for; at strength 0, if that is still to be chosen."""
    if name is None:
        if grouped or any(value is not None for value in (strength, l1_ratio, reference)):
            raise DataError("--strength, --l1-ratio, --grouped and --reference need --penalty.")
        return None
    strength = strength or 0.0
    if (name == "elasticnet") != (l1_ratio is not None):
        raise DataError("--penalty elasticnet needs --l1-ratio, and the other penalties take none.")
    if l1_ratio is not None:
        return jc.ElasticNet(strength, l1_ratio, grouped=grouped, reference=reference)
    return (jc.Lasso if name == "lasso" else jc.Ridge)(strength, grouped=grouped, reference=reference)


def cross_validated(penalty: Any, formula: str, table: Table, seed: int, **arguments: Any) -> Any:
    """The penalty at the largest strength that scores within one standard error of the best, over ten folds."""
    if arguments.pop("nests") is not None:
        raise DataError("A nested logit cannot be penalized. Leave out --penalty or --nest.")
    kind = {"l1_ratio": penalty.l1_ratio, "grouped": penalty.grouped, "reference": penalty.reference}
    path = jc.fit_path(formula, table.frame, seed=seed, **kind, **arguments)
    warn(f"No --strength was given, so 10-fold cross-validation chose {path.one_se:.6g} (the one-standard-error rule).")
    return path.fit().penalty
