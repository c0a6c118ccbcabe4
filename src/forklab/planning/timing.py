"""How long the nodes that are not cached will take, from similar nodes that this machine has computed.

A small model's time goes to steps and to loading, and not to FLOPs. So a rough rule counts all three, and
earlier nodes, where there are any, say by how much the rule is off.
"""

import math
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from statistics import median
from typing import Any

from forklab.nodes.compilation import on_gpu
from forklab.planning.estimate import StageWork, StudyCost
from forklab.planning.plan import Plan
from forklab.redaction import redact_value
from forklab.store.keys import digest_of
from forklab.store.store import Manifest, Store

# The rule's figures are rounded from runs of the bundled studies on an H100 and on an EPYC.
_LONE_GPU_STEP_SECONDS, _CPU_STEP_SECONDS, _DECODING_STEP_SECONDS = 0.025, 0.003, 0.002
_FLOPS_PER_THREAD = 70e9
_NODE_SECONDS, _STARTUP_SECONDS, _PARAMETERS_LOADED_A_SECOND = 0.05, 10, 1e8
_MOST_READ = 1000  # Only the latest nodes of a large store are read.
# Stages are alike if their FLOPs a step are within this factor, and so are models by their size.
_ALIKE, _NEAREST = 3, 9
_EVALS = ("eval", "judge")


@dataclass(frozen=True)
class Machine:
    jobs: int = 1
    threads: int = 1  # of each job
    gpus: int = 0


@dataclass(frozen=True)
class Forecast:
    seconds: float
    timed: float  # The share of the work whose time comes from earlier nodes.
    untimed_evals: bool  # Some evals are counted only by the time to load a model.


@dataclass(frozen=True)
class _Earlier:
    manifest: Manifest
    seconds: float
    model_bytes: int  # Of the checkpoint that it read, or 0.


def forecast(plan: Plan, cost: StudyCost, machine: Machine) -> Forecast:
    earlier: dict[str, list[_Earlier]] = {}
    for each in _earlier_nodes(plan.store, machine):
        earlier.setdefault(_likeness(each.manifest.identity), []).append(each)
    parameters = {
        key: graph.base.parameters or 0
        for graph in plan.by_base
        for keys in graph.checkpoints.values()
        for key in keys.values()
    }

    @cache  # The seeds of an arm ask the same.
    def from_earlier(likeness: str, size: StageWork | int) -> float | None:
        alike = earlier.get(likeness, [])
        return _eval_seconds(size, alike) if isinstance(size, int) else _stage_seconds(size, alike, machine)

    ends, total, timed, untimed_evals = dict[str, float](), 0.0, 0.0, False
    for key, node in plan.pending.items():
        known, guess = None, _NODE_SECONDS
        size = parameters.get(node.inputs.get("model", key), plan.parameters or 0)
        if work := cost.stages.get(key):
            stage = plan.nodes[node.identity.get("stage", key)]
            known = from_earlier(_likeness(stage.identity), work)
            guess += size / _PARAMETERS_LOADED_A_SECOND + _by_rule(work, machine)
        elif node.kind in _EVALS:
            size = size if node.kind == "eval" else 0
            guess += size / _PARAMETERS_LOADED_A_SECOND
            known = from_earlier(_likeness(node.identity), 4 * size)
            untimed_evals |= known is None
        seconds = guess if known is None else known
        ends[key] = seconds + max((ends.get(need, 0) for need in node.needs), default=0)
        total, timed = total + seconds, timed + (known or 0)
    share = timed / total if total else 0
    # Jobs that share a card wait for each other, which the times of earlier nodes already include.
    cards = (1 - share) * 3600 * cost.gpu_hours / machine.gpus if machine.gpus else 0
    longest = max(total / machine.jobs, cards, *ends.values())
    return Forecast(_STARTUP_SECONDS + longest, share, untimed_evals)


def _by_rule(work: StageWork, machine: Machine) -> float:
    if machine.gpus:
        return work.gpu_seconds(_LONE_GPU_STEP_SECONDS) + work.decoding_steps * _DECODING_STEP_SECONDS
    waiting = work.steps * _CPU_STEP_SECONDS + work.decoding_steps * _DECODING_STEP_SECONDS
    return waiting + work.flops / (_FLOPS_PER_THREAD * machine.threads)


def _stage_seconds(work: StageWork, earlier: list[_Earlier], machine: Machine) -> float | None:
    """From the earlier stages of its kind whose steps were nearest in size."""

    def distance(each: _Earlier) -> float:
        result = each.manifest.result
        return abs(math.log(result["flops"] / result["steps"] / (work.flops / work.steps)))

    def scaled(each: _Earlier) -> float:
        result = each.manifest.result
        theirs = _by_rule(
            StageWork(result["steps"], result["flops"], graphs=work.graphs),
            replace(machine, threads=result["placement"]["threads"]),
        )
        # What a node took beyond its steps is the time to load and to save.
        stepping = result["seconds"] * _by_rule(replace(work, decoding_steps=0), machine) / theirs
        return stepping + max(0, each.seconds - result["seconds"])

    if not (work.steps and work.flops):
        return None
    alike = [
        each for each in earlier if each.manifest.result.get("flops") and distance(each) < math.log(_ALIKE)
    ]
    return median(map(scaled, sorted(alike, key=distance)[:_NEAREST])) if alike else None


def _eval_seconds(model_bytes: int, earlier: list[_Earlier]) -> float | None:
    """From the same eval of models of about this size, or from the same judge."""
    alike = [
        each for each in earlier if each.model_bytes / _ALIKE <= model_bytes <= each.model_bytes * _ALIKE
    ]
    return median(each.seconds for each in alike) if alike else None


def _likeness(identity: dict[str, Any]) -> str:
    """Nodes can stand for each other if this is equal."""
    settings = redact_value(identity.get("settings") or identity.get("judge"))
    if identity["kind"] == "stage":
        settings = [settings.get("kind"), settings.get("objective")]
    return digest_of([identity["kind"], settings, identity.get("items")])


def _earlier_nodes(store: Store, machine: Machine) -> Iterator[_Earlier]:
    """The stages, evals and judges that ran on this machine and on its kind of device, the latest first."""
    keys = [key for key in store.stored_keys() if key.startswith(("stage", *_EVALS))]
    with suppress(FileNotFoundError):  # Another process may be removing nodes.
        keys = sorted(keys, key=lambda key: store.path(key).stat().st_mtime, reverse=True)
    for key in keys[:_MOST_READ]:
        began, ended, *host = store.recall(("ran", key)) or (0, 0)
        if host != [platform.node()] or not (manifest := store.manifest(key)):
            continue
        if placement := manifest.result.get("placement"):
            crowding = placement.get("jobs_per_gpu", 1) * machine.gpus / machine.jobs if machine.gpus else 1
            same_device = on_gpu(placement["device"]) == bool(machine.gpus) and placement["ranks"] == 1
            if not (same_device and 1 / _ALIKE <= crowding <= _ALIKE):
                continue
        model = store.manifest(manifest.identity["model"]) if key.startswith("eval") else None
        files = model.files.items() if model else ()
        yield _Earlier(manifest, ended - began, sum(f["size"] for name, f in files if "safetensors" in name))
