"""`forklab gpu-check`."""

import json
from typing import Annotated

import typer

from forklab.errors import InputError, NodeError


def gpu_check(
    small: Annotated[bool, typer.Option("--small", help="Time a tiny model, on any device.")] = False,
    peak_tflops: Annotated[
        float | None, typer.Option(min=1e-6, help="The device's dense bf16 peak.", show_default="an H100's")
    ] = None,
) -> None:
    """Check bf16 against fp32, and time a random 1B OLMo 2 beside the HF Trainer. Needs no network."""
    from forklab.model.device import choose_compute
    from forklab.runner.gpu_check import H100_PEAK_TFLOPS, OLMO_2_1B, SMALL, check_device

    device = choose_compute().device
    if device != "cuda" and not small:
        raise InputError("No CUDA device is visible. Add --small to run the checks on this machine anyway.")
    result = check_device(device, SMALL if small else OLMO_2_1B, peak_tflops or H100_PEAK_TFLOPS)
    print(json.dumps(result, indent=2))
    if not result["passed"]:
        raise NodeError("the fast path differs from plain fp32 on this device. Do not trust its results.")
