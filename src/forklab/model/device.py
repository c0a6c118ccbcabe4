"""Where a model runs, and in which precision."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# What CUDA itself takes from a card for each process, outside torch's allocator.
_CONTEXT_BYTES = 1e9
_halvings = ContextVar("halvings", default=0)  # Each node of a shared process has its own.


@dataclass(frozen=True)
class Compute:
    device: str = "cpu"
    precision: str = "fp32"

    def autocast(self, cached: bool = True) -> contextlib.AbstractContextManager[object]:
        """A graph must round the weights itself, so what may be recorded is not `cached`."""
        enabled = self.precision == "bf16"
        return torch.autocast(self.device, torch.bfloat16, enabled, None if cached else False)


def choose_compute(precision: str = "fp32") -> Compute:
    """The best device here, unless FORKLAB_DEVICE names one. `auto` is bf16 only where bf16 is fast."""
    device = os.environ.get("FORKLAB_DEVICE") or _best_device()
    if precision == "auto":
        precision = "bf16" if has_fast_bf16(device) else "fp32"
    return Compute(device, precision)


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def has_fast_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def device_name(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else device


def take_gpu_share(jobs_per_gpu: int, jobs_here: int = 1) -> None:
    """Holds this process to its share, so that whether a node fits never depends on its neighbours."""
    if torch.cuda.is_available():
        device = int(os.environ.get("LOCAL_RANK", "0"))
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(
            jobs_here * max(0.0, 1 / jobs_per_gpu - _CONTEXT_BYTES / total), device
        )


def set_halvings(count: int) -> None:
    """From here on, `fit_batch` halves every size so many times. It is set after running out of memory."""
    _halvings.set(count)


def fit_batch(size: int) -> int:
    """The rows or tokens to put through a model at once, where `size` is the usual number."""
    return max(1, size >> _halvings.get())


@contextlib.contextmanager
def repeatable_backward() -> Iterator[None]:
    """Turns on strict determinism, without which fused attention adds its gradients in a varying order.

    The strict mode stays off elsewhere, since it forbids the sampler's cumulative sums.
    """
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True, warn_only=True)


def configure_process(threads: int) -> None:
    torch.set_num_threads(threads)
    if torch.cuda.is_available():
        # Without these settings, computing a node twice would not give the same bytes.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # glibc gives large blocks back to the kernel, so that every step would fault its pages in again.
    _set_malloc({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})


def return_freed_memory() -> None:
    """Gives large blocks back to the kernel, until the process is configured again.

    Kept in the heap, the buffers that FSDP makes and frees for each block leave holes as large as the model.
    """
    _set_malloc({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**18})


def _set_malloc(settings: dict[int, int]) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            libc = ctypes.CDLL("libc.so.6")
            for option, value in settings.items():
                libc.mallopt(option, value)
