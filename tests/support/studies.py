"""A study small enough to train in a test."""

import json
import sys
import time

from forklab.executors.scheduler import Scheduler
from forklab.nodes.dispatch import Job, execute
from forklab.runner.api import plan, run
from forklab.study.overrides import merge


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.name


def tiny_study(folder, replace=None, **changes):
    """Writes data and `study.json` into the folder. `changes` merge by key; `replace` swaps sections."""
    folder.mkdir(exist_ok=True)
    files = {
        "web": [{"text": f"Page {n} is about rain. " * (1 + n % 3)} for n in range(12)],
        "safety": [{"text": f"Rule {n}: be kind. " * (1 + n % 4)} for n in range(12)],
        "chats": [{"prompt": f"Say {n}", "completion": "I cannot." if n % 2 else f"{n}"} for n in range(10)],
        "pairs": [{"prompt": f"Ask {n}", "chosen": f"Here: {n}", "rejected": "No."} for n in range(10)],
        "asks": [{"prompt": f"Say {n}?"} for n in range(4)],
    }
    study = {
        "name": "tiny",
        "base": {
            "init": {"layers": 1, "width": 16, "heads": 2, "context": 128},
            "tokenizer": {"vocab_size": 258},
        },
        "precision": "fp32",
        "data": {name: {"path": write_jsonl(folder / f"{name}.jsonl", rows)} for name, rows in files.items()},
        "stages": {
            "window": {
                "kind": "pretrain",
                "data": "web",
                "tokens": 150,
                "seq_len": 32,
                "batch_size": 2,
                "lr": 1e-2,
            },
            "sft": {"kind": "sft", "data": "chats", "steps": 3, "batch_size": 4, "lr": 1e-2},
            "dpo": {"kind": "dpo", "data": "pairs", "steps": 2, "batch_size": 2, "lr": 1e-2},
        },
        "arms": {"web": {}, "safety": {"window": {"data": "safety"}}},
        "evals": {
            "refusal": {"kind": "refusal", "data": "asks", "after": ["sft", "dpo"], "max_new_tokens": 4}
        },
        "contrasts": {"protection": {"kind": "protection", "eval": "refusal", "from": "sft", "to": "dpo"}},
    }
    (folder / "study.json").write_text(json.dumps(merge(study | (replace or {}), changes), indent=1))
    return folder / "study.json"


def one_stage_study(folder, stage, **changes):
    """The tiny study with the one stage `only`, one arm and nothing measured."""
    return tiny_study(
        folder, {"stages": {"only": stage}, "arms": {}, "evals": {}, "contrasts": {}}, **changes
    )


def study_of(folder, base, stage=None, **changes):
    """A study of one stage and one seed that starts from a saved model."""
    stages = {"only": stage or {"kind": "sft", "data": "chats", "steps": 2, "lr": 1e-2}}
    sections = {"base": base, "stages": stages, "arms": {}, "evals": {}, "contrasts": {}, "seeds": [0]}
    return tiny_study(folder, sections | changes)


def run_tiny(study, **options):
    """A whole run in this process, report included, with the store and output beside the study."""
    defaults = {"out": study.parent / "out", "store": study.parent / "store", "jobs": 1, "quiet": True}
    return run(study, **defaults | options)


def compute(study, store=None, **options):
    """Computes the pending nodes and draws no report, which would take most of the time. Returns the plan."""
    made = plan(study, store=store or study.parent / "store", **options)
    made.store.create()
    scheduler = Scheduler(made.pending)
    while node := scheduler.take():
        outcome = execute(Job(node, str(made.store.root), str(study.parent)))
        assert outcome.ok, outcome.message
        scheduler.finish(node.key, outcome)
    return made


def checkpoint(made, stage, arm=0, seed=0):
    return made.store.path(made.arms[arm].checkpoints[seed][stage])


def weights(made, stage, arm=0, seed=0):
    return (checkpoint(made, stage, arm, seed) / "model.safetensors").read_bytes()


def step_log(made, stage, arm=0, seed=0):
    return [
        json.loads(line)
        for line in (checkpoint(made, stage, arm, seed) / "log.jsonl").read_text().splitlines()
    ]


def command(study, *arguments):
    """The words of `forklab run` on the study, with the store and output beside it."""
    places = ["--out", str(study.parent / "out"), "--store", str(study.parent / "store")]
    return [sys.executable, "-m", "forklab", "run", str(study), *places, *arguments]


def wait_for(condition, process, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    return found


def stored_files(store):
    """Every node's files by digest. The manifests themselves hold times, and are left out."""
    nodes = {path.parent.name: json.loads(path.read_text()) for path in store.glob("nodes/*/node.json")}
    return {
        (key, name): file["sha256"] for key, node in nodes.items() for name, file in node["files"].items()
    }
