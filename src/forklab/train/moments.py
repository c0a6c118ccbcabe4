"""An optimiser's state as a file of whole tensors, which any number of ranks can write and read."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from forklab.errors import NodeError
from forklab.train.learner import Learner
from forklab.train.optimiser import Optimiser

_FILE = "optimiser.safetensors"


def save_moments(optimiser: Optimiser, learner: Learner, adapters: bool, folder: Path) -> None:
    """All ranks must call this together."""
    weights, tensors = learner.weights(), {}
    for name, local in _state(optimiser, adapters).items():
        whole = _gathered(local, weights[name.partition(":")[0]]) if learner.sharded and local.ndim else local
        if learner.ranks.is_main:
            tensors[name] = whole.cpu().contiguous()
    if learner.ranks.is_main:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / _FILE)


def load_moments(optimiser: Optimiser, learner: Learner, adapters: bool, folder: Path) -> None:
    weights, state = learner.weights(), _state(optimiser, adapters)
    with safe_open(folder / _FILE, "pt") as file:
        # Rows for untrained tokens come with the first stage on chats, so its parent may have none.
        stored = set(file.keys())
        state = {
            name: local for name, local in state.items() if name in stored or "trainable_tokens" not in name
        }
        if unmatched := sorted(state.keys() ^ stored):
            raise NodeError(
                f"The parent's optimiser and this stage's do not both have {unmatched[0]}. "
                "Give both stages the same optimiser and weights to train, or carry no moments."
            )
        for name, local in state.items():
            whole, weight = file.get_tensor(name), weights[name.partition(":")[0]]
            local.copy_(_shard(whole, weight) if learner.sharded and local.ndim else whole)


def _state(optimiser: Optimiser, adapters: bool) -> dict[str, Tensor]:
    """Weights are in the checkpoint, except for adapters, which it holds only merged."""
    return {name: tensor for name, tensor in optimiser.state().items() if adapters or ":" in name}


@torch.no_grad()
def _gathered(local: Tensor, weight: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    layout = weight.device_mesh, weight.placements
    return DTensor.from_local(local, *layout, shape=weight.shape, stride=weight.stride()).full_tensor()


def _shard(whole: Tensor, weight: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None).to_local()
