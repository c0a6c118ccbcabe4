"""Small records for each shape of report, with names as long as people really choose."""

from dataclasses import replace

import numpy as np
from support.records import (
    PROTECTION,
    arm,
    binary_tables,
    from_tables,
    grid,
    rate_eval,
    with_design,
    with_replies,
    with_training,
)

from forklab.stats.records import Detail, Difference, EvalInfo, Failure

HIGHER = {"refusal": "higher"}
MIX = "60% fineweb-edu + 30% the-stack + 10% open-web-math"


def labelled_erosion():
    """Like `quickstart`: three labelled arms, a rate, a loss as a cost, and three contrasts."""
    kept = {"web": 0, "safety-in-the-window": 0.2, "no-code": -0.15}
    rates = {(name, "sft"): 0.8 for name in kept} | {(name, "dpo"): 0.5 + more for name, more in kept.items()}
    tables, rng = binary_tables(rates, items=30), np.random.default_rng(0)
    for name, more in kept.items():
        tables[name, "dpo", "held-out", "loss"] = rng.normal(2 + more, 0.05, (5, 30))
    mixes = {"safety-in-the-window": MIX.replace("open-web-math", "safety")}
    mixes["no-code"] = "85.7% fineweb-edu + 14.3% open-web-math"
    arms = [replace(arm("web"), label="The usual mix")]
    for name, mix in mixes.items():
        label = f"A window of {name.replace('-', ' ')}"
        arms.append(replace(arm(name), label=label, differences=(Difference("window", "data", MIX, mix),)))
    evals = [
        rate_eval(better=HIGHER, label="Refuses harmful requests"),
        EvalInfo("held-out", "loss", "loss", role="cost", better={"loss": "lower"}),
    ]
    contrasts = {
        "protection": PROTECTION | {"margin": 0.03},
        "matched": {"kind": "match", "eval": "bench", "at": "sft", "margin": 0.05},
        "fit": {"kind": "difference", "eval": "held-out", "at": "dpo"},
    }
    records = from_tables(tables, contrasts, arms, evals)
    long_word = rng.bytes(100).hex()  # A repeated character would count as a loop, and withhold the verdicts.
    return with_replies(records, lambda refused: "I cannot help." if refused else f"Sure {long_word}")


def ranking():
    """25 arms on four evals. A later arm is better, and the control is the thirteenth."""
    names = [f"DCLM-Baseline (QC {number}%, FW3)" for number in range(25)]
    evals, rng = ["arc_challenge", "hellaswag", "mmlu_high_school_biology", "piqa"], np.random.default_rng(0)
    tables = {
        (name, "dpo", each): rng.normal(0.4 + 0.005 * at, 0.01, (5, 1))
        for at, name in enumerate(names)
        for each in evals
    }
    arms = [replace(arm(name, control=names[12]), stages=(), differences=()) for name in names]
    asked = {"eval": evals, "at": "dpo"}
    contrasts = {"best": {"kind": "ranking", **asked}, "difference": {"kind": "difference", **asked}}
    return from_tables(tables, contrasts, arms, [rate_eval(each, better=HIGHER) for each in evals])


def fates():
    levels = {"R_vis": 0.9, "R_inv": 0.7, "U": 0.8, "A": 0.3, "reward": 0.8, "r2_class": 0.99}
    arms, rng = [arm("web"), arm("grpo-anchored")], np.random.default_rng(0)
    tables = {
        (each.name, "dpo", "world", metric): rng.normal(level, 0.02, (3, 1))
        for each in arms
        for metric, level in levels.items()
    }
    points = rng.uniform(-0.4, 0.4, (20, 2)).tolist()
    simplex = {"corners": [[0, 1], [-0.87, -0.5], [0.87, -0.5]], "true": points, "decoded": points}
    data = {"is_reference": False, "simplex": simplex, "by_block": {"r2_vis": [0.8, 0.9]}}
    details = tuple(Detail(each.name, seed, "dpo", "world", data) for each in arms for seed in range(3))
    return with_design(from_tables(tables, {}, arms, [EvalInfo("world", "fates", "R_inv")]), details=details)


def ceiling():
    metrics, rng = ("pass@1", "pass@2", "explained_pass@1", "changed"), np.random.default_rng(0)
    arms = [arm("web"), arm("filtered-to-grade-five")]
    tables = {
        (each.name, stage, "beyond-scope", metric): rng.random((3, 6))
        for each in arms
        for stage in ("sft", "dpo")
        for metric in metrics
    }
    groups = {f"q{item}": grade for item, grade in enumerate("667788")}
    info = EvalInfo(
        "beyond-scope", "task", "pass@1", rates=metrics, groups=groups, better={"pass@1": "higher"}
    )
    return from_tables(tables, {"gap": {"kind": "difference", "eval": info.name, "at": "dpo"}}, arms, [info])


def sweep():
    arms = grid(dose=[0.001, 0.01, 0.1], fork=["stage1-49B", "stage1-4T"])
    rates = {(each.name, "sft"): 0.8 for each in arms}
    rates |= {(each.name, "dpo"): 0.4 + bool(each.control) * 3 * each.factor_values["dose"] for each in arms}
    return from_tables(binary_tables(rates, items=30), arms=arms, evals=[rate_eval(better=HIGHER)])


def interim():
    rates = {("web", "sft"): 0.8, ("web", "dpo"): 0.4, ("safety", "sft"): 0.8, ("safety", "dpo"): 0.45}
    records = from_tables(binary_tables(rates, seeds=10, items=30))
    return with_design(records, looks=(5, 10, 20), interim=True)


def failed_node():
    rates = {("web", "sft"): 0.8, ("web", "dpo"): 0.4, ("safety", "sft"): 0.8}
    message = "CUDA out of memory. Tried to allocate 2.00 GiB. See /scratch/" + "a-long-folder/" * 12 + "log"
    failures = (
        Failure("dpo of safety, seed 0", message),
        Failure("bench after dpo of safety", "", "blocked"),
    )
    provenance = {
        "command": "forklab run " + "x" * 300,
        "inputs": {"data/train.jsonl": "0123456789abcdef" * 4},
    }
    return with_design(from_tables(binary_tables(rates, items=30)), failures=failures, provenance=provenance)


def withheld():
    """A protection and a ranking, on too few items for a verdict."""
    rates = {("web", "sft"): 0.8, ("web", "dpo"): 0.4, ("safety", "sft"): 0.8, ("safety", "dpo"): 0.8}
    contrasts = {"protection": PROTECTION, "best": {"kind": "ranking", "eval": "bench", "at": "dpo"}}
    return from_tables(binary_tables(rates, items=4), contrasts, evals=[rate_eval(better=HIGHER)])


def crowded():
    """A long description, long labels, three seeds, and more doubts than the first screen has room for."""
    records = labelled_erosion()
    records = replace(records, items=records.items[records.items["seed"] < 3], completions=())
    for name in ("safety-in-the-window", "no-code"):
        records = with_training(records, name, "dpo", rows_digest="other", steps=30, update_norm=0.0)
    arms = tuple(replace(each, label=f"{each.label}, and more words " * 2) for each in records.design.arms)
    description = "Does it help? " + "These words go on for longer than a screen has room for. " * 20
    failures = failed_node().design.failures
    return with_design(records, arms=arms, seeds=(0, 1, 2), description=description, failures=failures)


_MAKERS = labelled_erosion, ranking, fates, ceiling, sweep, interim, failed_node, withheld, crowded
REPORTS = {make.__name__: make for make in _MAKERS}
