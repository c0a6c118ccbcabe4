"""The processes that train one node together. With one process, all of this does nothing."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, everything: Sequence[T]) -> list[T]:
        return list(everything[self.rank :: self.world_size])

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.world_size == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        self.gather(None)


def join_ranks(device: str) -> Ranks:
    """Join the group that torchrun's environment describes."""
    import torch
    import torch.distributed as dist

    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        # Ranks may wait long while the first tokenises or holds a lock. A dead rank is noticed anyway.
        dist.init_process_group(backend, timeout=timedelta(days=7))
    return Ranks(dist.get_rank(), dist.get_world_size())
