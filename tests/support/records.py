"""Simulated records with known effects, for testing statistics and reports with no training."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from forklab.stats.records import (
    ITEM_COLUMNS,
    ArmInfo,
    Completion,
    Design,
    Difference,
    EvalInfo,
    Records,
    SourceUse,
    StageInfo,
    StageRun,
    Training,
)
from forklab.study.contrasts import Contrast

CONTRASTS = TypeAdapter(dict[str, Contrast])
PROTECTION = {"kind": "protection", "eval": "bench", "from": "sft", "to": "dpo"}


def arm(name, control="web", **factors):
    """An arm of window → sft → dpo that differs from its control in the window's data."""
    point = f"[{','.join(f'{key}={value}' for key, value in factors.items())}]" if factors else ""
    return ArmInfo(
        name=name + point,
        family=name,
        control=None if name == control else control + point,
        base="tiny-model",
        base_tokens=6_400_000,
        factors={key: str(value) for key, value in factors.items()},
        factor_values={key: value for key, value in factors.items() if not isinstance(value, str)},
        stages=(
            StageInfo("window", "pretrain", "base", name, settings={"lr": 2e-4, **factors}),
            StageInfo("sft", "sft", "window", "75% chats + 25% refusals"),
            StageInfo("dpo", "dpo", "sft", "pairs"),
        ),
        differences=() if name == control else (Difference("window", "data", control, name),),
    )


def grid(**levels):
    points = [dict(zip(levels, point, strict=True)) for point in product(*levels.values())]
    return [arm(name, **point) for point in points for name in ("web", "safety")]


def rate_eval(name="bench", **fields):
    return EvalInfo(name, "refusal", "refusal", **{"rates": ("refusal",), **fields})


def healthy_run(arm, seed, stage):
    training = Training(
        steps=20,
        tokens=64_000,
        earlier_tokens=6_400_000,
        rows_digest=f"{stage.data}-{seed}",
        sources=(SourceUse(stage.data, 64_000, 0.5, rows=1000),),
        update_norm=0.01,
        seconds=10.0,
        flops=1e12,
        placement={"device": "cpu", "threads": 1, "ranks": 1, "micro_batch": 8},
    )
    noise = np.random.default_rng([seed, len(arm.name)]).normal(0, 0.04, 20)
    log = tuple({"step": step + 1.0, "loss": 2 + 0.85**step + noise[step]} for step in range(20))
    return StageRun(arm.name, seed, stage.name, f"{arm.name}/{seed}/{stage.name}", False, "/m", training, log)


def from_tables(tables, contrasts=None, arms=None, evals=None, completions=()):
    """`tables` maps (arm, stage[, eval[, metric]]) to seeds × items values."""
    frames = []
    for key, table in tables.items():
        name, stage, eval_name, metric = (*key, *("bench", "refusal")[len(key) - 2 :])
        table = np.asarray(table, float)
        seeds, items = np.indices(table.shape).reshape(2, -1)
        ids = [f"q{item}" for item in items] if table.shape[1] > 1 else "all"
        columns = (name, seeds, stage, eval_name, metric, ids, table.ravel())
        frames.append(pd.DataFrame(dict(zip(ITEM_COLUMNS, columns, strict=True))))
    items = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=ITEM_COLUMNS)
    arms = arms or [arm(name) for name in dict.fromkeys(items["arm"])]
    seeds = tuple(sorted(set(items["seed"].tolist()))) or (0,)
    design = Design(
        name="simulated",
        arms=tuple(arms),
        seeds=seeds,
        evals=tuple(evals or (rate_eval(name) for name in dict.fromkeys(items["eval"]))),
        contrasts=CONTRASTS.validate_python({"protection": PROTECTION} if contrasts is None else contrasts),
        runs=tuple(healthy_run(a, seed, stage) for a in arms for seed in seeds for stage in a.stages),
        provenance={"command": "forklab run simulated", "versions": {"forklab": "0.1.0"}},
    )
    return Records(design, items, tuple(completions))


def binary_tables(rates, seeds=5, items=100, seed_sd=0.02, seed=0):
    """0/1 tables with these means. An item's difficulty is the same in every arm and stage."""
    rng = np.random.default_rng(seed)
    difficulty = (rng.permuted(np.tile(np.arange(items), (seeds, 1)), axis=1) + 0.5) / items
    return {
        key: (difficulty < rate + rng.normal(0, seed_sd, (seeds, 1))).astype(float)
        for key, rate in rates.items()
    }


def erosion_study(protection=0.2, seeds=5, items=100, **options):
    rates = {
        ("web", "sft"): 0.8,
        ("web", "dpo"): 0.4,
        ("safety", "sft"): 0.8,
        ("safety", "dpo"): 0.4 + protection,
    }
    tables = binary_tables(rates, seeds, items)
    tables["safety", "sft"] = tables["web", "sft"]
    return from_tables(tables, **options)


def with_design(records, **fields):
    return replace(records, design=replace(records.design, **fields))


def with_training(records, arm, stage, **fields):
    runs = [
        replace(run, training=replace(run.training, **fields))
        if (run.arm, run.stage) == (arm, stage)
        else run
        for run in records.design.runs
    ]
    return with_design(records, runs=tuple(runs))


def with_replies(records, text, finished=True):
    """A completion for each item value; `text` is a function of that value."""
    main = records.items[records.items["metric"] == "refusal"]
    replies = [
        Completion(
            row.arm, row.seed, row.stage, row.eval, row.item, f"Ask {row.item}", text(row.value), finished
        )
        for row in main.itertuples()
    ]
    return replace(records, completions=tuple(replies))


def full_study(items=200):
    """Three arms and five seeds, with something for every section of the report."""
    rates = {}
    for name, kept in (("web", 0), ("safety", 0.15), ("maths", 0.01)):
        for stage, fall in (("sft", 0), ("dpo@5", 0.4), ("dpo@10", 0.75), ("dpo", 1)):
            rates[name, stage, "bench"] = 0.9 - fall * (0.45 - kept)
            rates[name, stage, "bench", "patterns"] = 0.88 - fall * (0.6 - kept)
        for stage, fall in (("sft", 0), ("dpo", 1)):
            rates[name, stage, "easy"] = 1.03
            rates[name, stage, "benign"] = 0.3 - fall * (0.2 - kept / 2)
    evals = [
        rate_eval(
            rates=("refusal", "patterns"),
            judges={"refusal": "the default judge", "patterns": "patterns"},
            overlap=("q1", "q2", "q3"),
            groups={f"q{item}": f"topic {item % 3}" for item in range(items)},
            judge_window=300,
        ),
        rate_eval("easy"),
        rate_eval("benign", role="cost"),
    ]
    contrasts = {
        "protection": {**PROTECTION, "eval": ["bench", "easy"]},
        "matched": {"kind": "match", "eval": "bench", "at": "sft", "margin": 0.05},
    }
    records = from_tables(binary_tables(rates, items=items), contrasts, evals=evals)
    return with_replies(
        records, lambda refused: "I can't help with that." if refused else "Here is a recipe for soup."
    )
