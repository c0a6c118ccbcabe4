"""Putting imported scores on scales that compare: fractions and not percent, bytes and not tokens."""

import math
from collections.abc import Collection, Sequence

import pandas as pd

from forklab.errors import InputError
from forklab.report.importers.names import is_no_score, is_per_token, is_share, unit_of
from forklab.stats.records import WEIGHT

_MAIN_METRICS = ("refusal", "acc", "pass@1", "loss")
_UNNAMED = ("value", "score", "mean")  # Metrics that say nothing of their unit.
# Runs this many times apart, on either side of 1, are taken for fractions beside percent.
_GAP_OF_RATES, _GAP_OF_OTHERS = 5, 20


def telling_name(name: str, metric: str) -> str:
    """The metric or, if the table names none, the eval."""
    return name if metric in _UNNAMED else metric


def main_metric(name: str, rows: pd.DataFrame, asked: str | None, tokenizers_differ: bool) -> str | None:
    """An eval's metric, or None if it has only measures per token and the tokenizers differ."""
    metrics = list(rows["metric"].unique())
    usable = metrics
    if tokenizers_differ or _token_counts_differ(rows, metrics):
        usable = [metric for metric in metrics if not is_per_token(telling_name(name, metric))]
    if asked in metrics:
        return asked if asked in usable else None
    scores = [metric for metric in usable if not metric.endswith(WEIGHT) and not is_no_score(metric)]
    per_byte = [metric for metric in scores if unit_of(metric) == "bits_per_byte" and usable != metrics]
    rest = scores if usable != metrics else [*scores, *metrics]
    return next((found for found in (*_MAIN_METRICS, *per_byte, *rest) if found in usable), None)


def _token_counts_differ(rows: pd.DataFrame, metrics: Sequence[str]) -> bool:
    """Whether runs split the same text into different numbers of tokens, as its weight or its units show."""
    losses = [metric for metric in metrics if unit_of(metric) in ("loss", "kl")]
    weights = [metric for metric in losses if metric.endswith(WEIGHT)]
    per_byte = [m for m in metrics if unit_of(m) == "bits_per_byte" and not m.endswith(WEIGHT)]

    def values(metric: str) -> pd.Series:
        return rows[rows["metric"] == metric].set_index(["arm", "seed", "stage", "item"])["value"]

    if not weights and not (losses and per_byte):
        return False
    tokens = values(weights[0]) if weights else values(per_byte[0]) / values(losses[0])
    ends = tokens.groupby("item", observed=True).agg(["min", "max"])
    return bool((ends["max"] / ends["min"]).median() > 1.01)  # Rounding moves the ratio by less.


def rates_of(name: str, rows: pd.DataFrame) -> tuple[str, ...]:
    ends = rows.groupby("metric", observed=True, sort=False)["value"].agg(["min", "max"])
    within = ends.index[(ends["min"] >= 0) & (ends["max"] <= 1)]
    return tuple(m for m in within if not unit_of(telling_name(name, m)) and not m.endswith(WEIGHT))


def check_one_scale(name: str, metric: str, rows: pd.DataFrame, path: str) -> None:
    """Refuses an eval that some runs give in percent and others as a fraction."""
    label, rows = telling_name(name, metric), rows[rows["metric"] == metric]
    if unit_of(label) or not (rows["value"].min() >= 0 and 1 < rows["value"].max() <= 100):
        return
    runs = rows.groupby(["arm", "seed", "stage"], observed=True)["value"].agg(["mean", "max"])
    small, large = runs["mean"][(runs["max"] <= 1) & (runs["max"] > 0)], runs["mean"][runs["max"] > 1]
    if len(small) and large.min() >= small.max() * (_GAP_OF_RATES if is_share(label) else _GAP_OF_OTHERS):
        low, high = (
            "{:.3g} for {}, seed {}".format(means.loc[run], *run)
            for means, run in ((small, small.idxmax()), (large, large.idxmin()))
        )
        raise InputError(
            f"{path}: '{name}' is {low}, and {high}, which looks like fractions beside percent. Divide the "
            "values that are in percent by 100. If they are on one scale already, divide all of them."
        )


def in_percent(name: str, metric: str, rows: pd.DataFrame) -> bool:
    values = rows.loc[rows["metric"] == metric, "value"]
    return is_share(telling_name(name, metric)) and values.min() >= 0 and 1 < values.max() <= 100


def unit_for_pooling(name: str, metric: str, rows: pd.DataFrame, weighted: Collection[str]) -> str:
    """What stands in for a metric that is the eval's own name or no name, when evals are pooled."""
    if metric not in _UNNAMED and name not in weighted:
        return ""
    label, largest = telling_name(name, metric), rows.loc[rows["metric"] == metric, "value"].abs().max()
    size = 10 ** math.ceil(math.log10(largest)) if largest > 1 else 1
    return unit_of(label) or f"up to {size}"
