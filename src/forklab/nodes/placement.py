"""How a stage runs: what the machine decides, which changes its rounding and stays out of its key."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from transformers import AutoConfig

from forklab.model.device import choose_compute, device_name
from forklab.model.shortcuts import not_taken
from forklab.model.size import estimate_parameters
from forklab.nodes.compilation import why_not_compile
from forklab.nodes.node import Workspace
from forklab.nodes.precision import PrecisionResult
from forklab.nodes.stage import StageSpec
from forklab.store.atomic import read_json, write_json
from forklab.store.store import Manifest
from forklab.train.graphs import RECORDERS
from forklab.train.memory import choose_micro_batch, needs_sharding
from forklab.train.stage import TrainedStage


@dataclass(frozen=True)
class Placement:
    """It is recorded with the node, and paired nodes that differ in any field of it raise an alarm."""

    device: str
    precision: str
    threads: int
    ranks: int
    micro_batch: int
    sharded: bool
    compiled: bool
    # After each of these numbers of steps, memory ran out and the micro-batch was halved.
    halved_after: tuple[int, ...] = ()
    graphs: bool = False  # Whether small steps may be filled to fixed shapes, to be replayed.

    def halvings(self, steps_done: int) -> int:
        return sum(step <= steps_done for step in self.halved_after)


def place(spec: StageSpec, stage: TrainedStage, space: Workspace) -> Placement:
    """It is chosen when a stage first starts, and kept when it resumes or replays, so its bytes repeat."""
    placement, file = _choose(spec, stage, space), space.work / "placement.json"
    if space.ranks.is_main:
        earlier = space.store.manifest(space.node.identity.get("stage", space.node.key))
        # An attempt that saved nothing leaves nothing to repeat.
        resumes = any(space.work.glob("checkpoints/step-*"))
        if recorded := (resumes and read_json(file)) or (earlier and earlier.result["placement"]):
            known = {
                field.name: recorded[field.name] for field in fields(Placement) if field.name in recorded
            }
            placement = _repeat(Placement(**known), placement, stage)
        placement = replace(placement, halved_after=_halved_after(placement, read_json(file), earlier, space))
        write_json(file, asdict(placement))
        if not placement.compiled:
            why = why_not_compile(
                stage.compile, spec.workload, placement.device, placement.precision, space.store
            )
            not_taken("compiled training", why or "the attempt that it repeats was not compiled")
    return space.ranks.gather(placement)[0]


def _halved_after(
    placement: Placement, attempt: dict[str, Any] | None, earlier: Manifest | None, space: Workspace
) -> tuple[int, ...]:
    """A retry halves from the step that failed, so that the checkpoints and snapshots before it stand."""
    log, saved = space.work / "log.jsonl", space.work.glob("checkpoints/step-*")
    logged = log.read_bytes().count(b"\n") if log.exists() else 0
    done = max([logged, *(int(folder.name.removeprefix("step-")) for folder in saved)])
    if space.retries:
        return (*(attempt or {}).get("halved_after", ()), done)
    finished = earlier.result["placement"].get("halved_after", ()) if earlier else ()
    # A halving that no step was taken with did not help, as when another program held the memory.
    return tuple(step for step in placement.halved_after if step < done or step in finished)


def after_failed_trial(placement: Placement, spec: StageSpec, space: Workspace) -> Placement:
    """A stage whose compiled code failed is recorded, and resumed, with the passes of one not compiled."""
    assert isinstance(spec.stage, TrainedStage)
    plain = _choose(spec, spec.stage.model_copy(update={"compile": False}), space)
    placement = replace(placement, compiled=False, micro_batch=min(placement.micro_batch, plain.micro_batch))
    if space.ranks.is_main:
        write_json(space.work / "placement.json", asdict(placement))
    return placement


def _repeat(recorded: Placement, chosen: Placement, stage: TrainedStage) -> Placement:
    """What the user has set since wins, because such settings are the remedies for a failed attempt."""
    resharded = stage.parallel != "auto" and recorded.sharded != chosen.sharded
    if resharded or (recorded.device, recorded.ranks) != (chosen.device, chosen.ranks):
        return chosen
    if stage.micro_batch_tokens not in (None, recorded.micro_batch):
        recorded = replace(recorded, halved_after=())
    compiled = recorded.compiled if stage.compile == "auto" else stage.compile
    micro_batch, graphs = stage.micro_batch_tokens or recorded.micro_batch, recorded.graphs and chosen.graphs
    return replace(recorded, micro_batch=micro_batch, compiled=compiled, graphs=graphs)


def _choose(spec: StageSpec, stage: TrainedStage, space: Workspace) -> Placement:
    checks = (role for role in space.node.inputs if role.startswith("precision:"))
    sound = all(space.input_result(role, PrecisionResult)["sound"] for role in checks)
    compute = choose_compute("fp32" if spec.precision == "auto" and not sound else spec.precision)
    config = AutoConfig.from_pretrained(space.input("parent"), trust_remote_code=spec.trust_remote_code)
    # Where the config does not tell, the files do, since a stored weight takes four bytes.
    stored = sum(file.stat().st_size for file in space.input("parent").glob("*.safetensors")) // 4
    parameters, ranks = estimate_parameters(config.to_dict()) or stored, space.ranks.world_size
    too_large = stage.parallel == "auto" and needs_sharding(parameters, compute.device)
    sharded = ranks > 1 and (stage.parallel == "fsdp" or too_large)
    device = device_name(compute.device)
    compiled = not why_not_compile(stage.compile, spec.workload, device, compute.precision, space.store)
    micro_batch = stage.micro_batch_tokens or choose_micro_batch(
        config.get_text_config(),
        parameters // (ranks if sharded else 1),
        compute.device,
        compute.precision,
        stage.activation_checkpointing,
        compiled,
    )
    graphs = compute.device in RECORDERS and stage.compile is not False
    return Placement(
        device, compute.precision, space.threads, ranks, micro_batch, sharded, compiled, (), graphs
    )
