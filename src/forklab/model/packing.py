"""Laying examples out as a model's input: packed into one row, or padded where packing is not safe."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from forklab.model.attention import PackedRows, RaggedRows
from forklab.text.examples import Example, Group, count_tokens

Unit = TypeVar("Unit")

# Below this length, one more attention call costs more than the padding that it saves.
_SHORT = 48


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]  # keywords for the model
    scored: Tensor  # indices into the flattened tokens, example after example
    labels: Tensor
    rows: list[np.ndarray]  # for each example, where its tokens lie
    # The rest is for a batch of a fixed shape, which `model/filler.py` makes.
    fixed: bool = False
    real: Tensor | None = None  # for each scored position, whether it is not filler; None if none is
    owners: Tensor | None = None  # for each scored position, the number of its example, or -1
    examples: int = 0


def pack(groups: Sequence[Group], device: str, ragged: bool = False) -> Batch:
    batch = packed_on_host(groups)
    layout = _layout(batch.rows, batch.inputs["input_ids"].shape[1], device, ragged)
    inputs = {name: to_device(array, device) for name, array in batch.inputs.items()} | {"layout": layout}
    return Batch(inputs, to_device(batch.scored, device), to_device(batch.labels, device), batch.rows)


def packed_on_host(groups: Sequence[Group]) -> Batch:
    """One row with no layout yet, which has NumPy's arrays in place of tensors."""
    tokens, positions, rows = [], [], []
    size = 0
    for group in groups:
        shared, first = _shared_prefix_length(group), size
        for number, example in enumerate(group):
            skip = shared if number else 0
            added = len(example.inputs) - skip
            tokens.append(example.inputs[skip:])
            positions.append(np.arange(skip, skip + added))
            rows.append(np.concatenate([np.arange(first, first + skip), np.arange(size, size + added)]))
            size += added
    inputs = {"input_ids": np.concatenate(tokens)[None], "position_ids": np.concatenate(positions)[None]}
    return Batch(inputs, *scored_tokens([example for group in groups for example in group], rows), rows)


def pad(groups: Sequence[Group], device: str) -> Batch:
    examples = [example for group in groups for example in group]
    lengths = np.array([len(example.inputs) for example in examples])
    real = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(real.shape, dtype=np.int64)
    tokens[real] = np.concatenate([example.inputs for example in examples])
    rows = [number * real.shape[1] + np.arange(length) for number, length in enumerate(lengths)]
    inputs = {"input_ids": to_device(tokens, device), "attention_mask": to_device(real, device)}
    scored, labels = scored_tokens(examples, rows)
    return Batch(inputs, to_device(scored, device), to_device(labels, device), rows)


def packed_size(group: Group) -> int:
    """The tokens that a group takes up in a packed row."""
    return count_tokens(group) - (len(group) - 1) * _shared_prefix_length(group)


def split_by_size(units: Iterable[Unit], sizes: Iterable[int], limit: int) -> Iterator[list[Unit]]:
    """Splits units into consecutive runs of total size at most `limit`. A larger unit gets its own run."""
    run: list[Unit] = []
    total = 0
    for unit, size in zip(units, sizes, strict=True):
        if run and total + size > limit:
            yield run
            run, total = [], 0
        run.append(unit)
        total += size
    if run:
        yield run


def to_device(array: np.ndarray | Tensor, device: str) -> Tensor:
    return pinned(array, device).to(device, non_blocking=device == "cuda")


def pinned(array: np.ndarray | Tensor, device: str) -> Tensor:
    """A tensor to copy to the device. A copy from pageable memory would make the host wait for a GPU."""
    if isinstance(array, Tensor):
        return array
    tensor = torch.from_numpy(np.asarray(array, order="C"))
    return tensor.pin_memory() if device == "cuda" else tensor


def map_arrays(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies the function to each array or tensor within dictionaries and dataclasses."""
    if isinstance(value, np.ndarray | Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: map_arrays(part, function) for name, part in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **map_arrays(vars(value), function))
    return value


def scored_tokens(examples: Sequence[Example], rows: Sequence[np.ndarray]) -> tuple[Any, Any]:
    """Where the scored positions lie, and their labels."""
    scored = np.concatenate([row[example.positions] for row, example in zip(rows, examples, strict=True)])
    return scored, np.concatenate([example.labels for example in examples])


def _shared_prefix_length(group: Group) -> int:
    if len(group) == 1:
        return 0
    shortest = min(len(example.inputs) for example in group)
    starts = np.stack([example.inputs[:shortest] for example in group])
    return int(np.argmin(np.append((starts == starts[0]).all(axis=0), False)))


def _layout(rows: list[np.ndarray], size: int, device: str, ragged: bool) -> PackedRows | RaggedRows:
    if all(len(row) * len(rows) == size for row in rows):
        return PackedRows(((len(rows), len(rows[0])),), None, None)
    return _ragged(rows, size, device) if ragged else _bucket(rows, size, device)


def _ragged(rows: list[np.ndarray], size: int, device: str) -> RaggedRows:
    ends = to_device(np.cumsum([0, *map(len, rows)], dtype=np.int32), device)
    gather, longest = np.concatenate(rows), max(map(len, rows))
    if len(gather) == size:
        return RaggedRows(ends, longest, None, None)
    inverse = np.unique(gather, return_index=True)[1]
    return RaggedRows(ends, longest, to_device(gather, device), to_device(inverse, device))


def _bucket(rows: list[np.ndarray], size: int, device: str) -> PackedRows:
    buckets: list[list[int]] = []
    gather, inverse = [], np.empty(size, dtype=np.int64)
    slot = 0
    for row in sorted(rows, key=len, reverse=True):
        if not buckets or (buckets[-1][1] > _SHORT and len(row) < 0.7 * buckets[-1][1]):
            buckets.append([0, len(row)])
        buckets[-1][0] += 1
        gather += [row, np.zeros(buckets[-1][1] - len(row), dtype=np.int64)]
        inverse[row] = np.arange(slot, slot + len(row))
        slot += buckets[-1][1]
    shapes = tuple((count, length) for count, length in buckets)
    return PackedRows(shapes, to_device(np.concatenate(gather), device), to_device(inverse, device))
