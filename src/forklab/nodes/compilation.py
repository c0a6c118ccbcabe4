"""Whether a stage with `compile: auto` is compiled. Nothing here imports torch."""

from dataclasses import dataclass

from forklab.data.sources.base import Source
from forklab.nodes.data.tokens import DataResult, source_size
from forklab.nodes.node import result_of
from forklab.store.store import Store
from forklab.study.stages import Stage
from forklab.train.stage import TrainedStage

# On an H200, compiling took a stage from 33% to 49% of the peak, and its first step took 45 seconds.
_SECONDS_SAVED_PER_FLOP = (1 / 0.33 - 1 / 0.49) / 989e12
_SECONDS_TO_COMPILE = 45
# Each node traces the model, loads the code and tries it. This is a guess, and not a measurement.
_SECONDS_PER_NODE = 15


@dataclass(frozen=True)
class Workload:
    """The stage of one arm, which stands for all nodes of that name so that they choose alike."""

    stage: Stage
    parameters: int
    nodes: int  # over all arms and all planned looks
    sources: dict[str, Source]
    data: dict[str, str]  # The keys of their rows, which are stored before any training starts.
    paired: bool | None = None  # Whether a stored node of the same name and seed was compiled on a GPU.


def on_gpu(device_name: str) -> bool:
    return device_name not in ("cpu", "mps")


def why_not_compile(
    setting: bool | str, workload: Workload | None, device_name: str, precision: str, store: Store
) -> str | None:
    if setting != "auto":
        return None if setting else "the stage sets compile: false"
    if not (on_gpu(device_name) and precision == "bf16"):
        return "it is chosen only for bf16 on a GPU"
    if workload and workload.paired is not None:
        return None if workload.paired else "a stored node that it is compared with was not compiled"
    if workload and workload.stage.dose_unit != "tokens":
        return "the stage samples its own tokens, so the length of its rows is not known"
    if not (workload and (flops := _flops(workload, store))):
        return "the stage's size is not known"
    saved, cost = flops * _SECONDS_SAVED_PER_FLOP, _SECONDS_PER_NODE + _SECONDS_TO_COMPILE / workload.nodes
    return None if saved > cost else f"it would save about {saved:.0f} s a node, and cost {cost:.0f} s"


def _flops(workload: Workload, store: Store) -> float:
    assert isinstance(workload.stage, TrainedStage)
    stored = {name: result_of(store.manifest(key), DataResult) for name, key in workload.data.items()}
    sizes = {name: source_size(source, stored.get(name)) for name, source in workload.sources.items()}
    return (workload.stage.estimate(sizes).tokens or 0) * workload.stage.flops_per_token(workload.parameters)
