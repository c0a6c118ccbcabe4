"""Replaying the decoding step as a CUDA graph, which must agree with the plain step in every call."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from forklab.model.sampling.series import Capture, Step
from forklab.model.sampling.slots import Slots
from forklab.model.shortcuts import describe

# Recording and checking a graph takes a few steps, so one is made only if enough may follow.
_GRAPH_STEPS, _WORTH_A_GRAPH = 4, 8
_MOST_GRAPHS = 64
# cuBLAS keeps 32 MB for each pair of a thread and a stream, so a thread takes only its own streams again.
_this_thread = threading.local()


class GraphError(Exception):
    """The slots may hold anything after this, so their rows must start again."""


def graphed_steps(slots: Slots, count: int, ahead: int, recorder: Callable[[], Capture]) -> None:
    """Takes `count` steps, of about `ahead` that will have the slots' present shape."""
    buffers, shape = slots.buffers, slots.shape()
    assert buffers
    if shape not in buffers.graphs and (count < _GRAPH_STEPS or ahead < _WORTH_A_GRAPH):
        for _ in range(count):
            slots.step()
        return
    try:
        if shape not in buffers.graphs:
            if len(buffers.graphs) == _MOST_GRAPHS:
                buffers.drop_graphs()
            slots.step()  # It may compile, and try the compiled code, which a capture could not.
            buffers.capture = buffers.capture or recorder()
            buffers.graphs[shape] = buffers.capture(slots.step)
            slots.step()  # The check comes after another step, to catch a value frozen into the graph.
            count -= _GRAPH_STEPS - 1
        for _ in range(count - 1):
            buffers.graphs[shape]()
        # The check comes last, so that the host's work on it overlaps the replays.
        if shape in buffers.checked:
            buffers.graphs[shape]()
            return
        agrees = _agrees(slots, buffers.graphs[shape])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model or a driver can refuse a capture in many ways.
        raise GraphError(describe(error)) from None
    if not agrees:
        raise GraphError("a replayed step differs from the plain step")
    buffers.checked.add(shape)


def _agrees(slots: Slots, replay: Step) -> bool:
    """Takes one step in both ways. They run the same kernels on the same values, so every bit must agree."""
    before = [tensor.clone() for tensor in slots.state()]
    replayed = [tensor.clone() for tensor in (replay(), *slots.state())]
    for tensor, saved in zip(slots.state(), before, strict=True):
        tensor.copy_(saved)
    pairs = zip(replayed, (slots.step(), *slots.state()), strict=True)
    return all(torch.equal(actual.nan_to_num(), expected.nan_to_num()) for actual, expected in pairs)


class CudaRecorder:
    """Records graphs that share one pool of memory, on a stream that no other graph is recorded on.

    They may share the pool because they never run at once, and a step leaves nothing in it for the next.
    Destroying any graph of a stream frees that stream's cuBLAS workspace (pytorch/pytorch#193402).
    """

    def __init__(self) -> None:
        self._graphs: list[torch.cuda.CUDAGraph] = []
        idle = vars(_this_thread).setdefault("idle_streams", [])
        # torch hands out the same 32 streams of each priority in turn, and others ask for the default.
        self._stream = idle.pop() if idle else torch.cuda.Stream(priority=-1)
        weakref.finalize(self, _release, self._graphs, self._stream, idle).atexit = False

    def __call__(self, step: Step) -> Step:
        graph, stream, main = torch.cuda.CUDAGraph(), self._stream, torch.cuda.current_stream()
        pool = self._graphs[0].pool() if self._graphs else None
        number = len(self._graphs)
        self._graphs.append(graph)
        stream.wait_stream(main)
        try:
            # `torch.cuda.graph` would stay on its stream if the capture failed.
            with torch.cuda.stream(stream):
                # This step warms the stream up. It also finds a wait for the host, as in some experts and
                # RoPE types, while that is a clean error: in a capture it would leave torch in a bad state.
                with _waiting_is_an_error():
                    step()
                # Other threads, such as NCCL's watchdog, may go on calling CUDA.
                capture = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
                # Garbage may hold an older graph, and destroying one would spoil the recording.
                with no_collection(), capture:
                    output = step()
        finally:
            main.wait_stream(stream)

        def replay() -> Tensor:
            # This holds the recorder, so that no graph is destroyed after its stream has gone to another.
            self._graphs[number].replay()
            return output

        return replay


def _release(
    graphs: list[torch.cuda.CUDAGraph], stream: torch.cuda.Stream, idle: list[torch.cuda.Stream]
) -> None:
    graphs.clear()
    idle.append(stream)


@contextmanager
def no_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def _waiting_is_an_error() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
