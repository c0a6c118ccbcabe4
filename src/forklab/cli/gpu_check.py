"""`forklab gpu-check`."""

import json
import sys
from typing import Annotated

import typer

from forklab.errors import InputError, NodeError
from forklab.gpu_check.parts import DEFAULT_PARTS, PARTS, STUDY_SEEDS, parse_parts


def gpu_check(
    small: Annotated[bool, typer.Option("--small", help="Time a tiny model, on any device.")] = False,
    peak_tflops: Annotated[
        float | None, typer.Option(min=1e-6, help="The device's dense bf16 peak.", show_default="the card's")
    ] = None,
    parts: Annotated[str, typer.Option(help=f"With commas: {', '.join(PARTS)}; or all.")] = ",".join(
        DEFAULT_PARTS
    ),
    seeds: Annotated[int, typer.Option(min=1, help="The seeds of the part `study`.")] = STUDY_SEEDS,
) -> None:
    """Check a GPU's numbers, and time a random 1.5B OLMo 2 beside TRL with Liger. Needs no network."""
    chosen = parse_parts([parts])

    from forklab.gpu_check.check import check_device
    from forklab.gpu_check.generated import OLMO_2_1B, SMALL
    from forklab.model.device import choose_compute

    device = choose_compute().device
    if device != "cuda" and not small:
        raise InputError("No CUDA device is visible. Add --small to run the checks on this machine anyway.")
    shape = SMALL if small else OLMO_2_1B
    result = check_device(
        device, shape, peak_tflops, chosen, seeds, lambda text: print(text, file=sys.stderr)
    )
    print(json.dumps(result, indent=2))
    if not result["passed"]:
        raise NodeError("a check failed on this device, as shown above. Do not trust its results.")
