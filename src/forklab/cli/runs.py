"""The commands that run a study, or prepare for a run: `run`, `plan`, `status` and `gpu-check`."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from forklab.cli import options
from forklab.errors import InputError, NodeError
from forklab.gpu_check.parts import DEFAULT_PARTS, PARTS, STUDY_SEEDS, parse_parts


def run(
    study: options.Study,
    out: Annotated[Path | None, Option(help="Where the results go.", show_default="runs/NAME")] = None,
    store: options.StoreFolder = None,
    settings: options.Settings = None,
    jobs: Annotated[int | None, Option(min=1, help="Nodes at once.", show_default="what fits")] = None,
    ranks: Annotated[int, Option(min=1, help="Processes per node.")] = 1,
    executor: Annotated[str, Option(help="local or slurm.")] = "local",
    null: options.Null = False,
    jobs_per_gpu: Annotated[
        int | None, Option(min=1, help="Nodes that share one GPU.", show_default="what fits")
    ] = None,
    update_pins: options.UpdatePins = False,
) -> None:
    """Train and measure a study, reusing all that is cached, and write its report."""
    from rich.console import Console

    from forklab.runner import api

    changes = options.parse_settings(settings)
    results = api.run(
        study,
        out=out,
        store=store,
        set=changes,
        jobs=jobs,
        jobs_per_gpu=jobs_per_gpu,
        ranks=ranks,
        executor=executor,
        null=null,
        update_pins=update_pins,
    )

    from forklab.report.terminal import print_summary

    print_summary(results, Console())
    if failed := [failure for failure in results.failures if failure.kind != "blocked"]:
        others = f"{len(failed) - 1} more failed, and " if len(failed) > 1 else ""
        blocked = len(results.failures) - len(failed)
        raise NodeError(f"{failed[0].label}: {failed[0].message} ({others}{blocked} later nodes did not run)")


def plan(
    study: options.Study,
    store: options.StoreFolder = None,
    settings: options.Settings = None,
    null: options.Null = False,
    update_pins: options.UpdatePins = False,
) -> None:
    """Show a study's tree, where its arms differ, what is cached, and the cost. Trains nothing."""
    from rich.console import Console

    from forklab.executors.machine import machine_for
    from forklab.planning.plan_view import describe_plan
    from forklab.runner import api

    console = Console()
    changes = options.parse_settings(settings)
    made = api.plan(study, store=store, set=changes, null=null, update_pins=update_pins)
    view = describe_plan(made, machine_for(made))
    # Unwrapped in a pipe or a log, where lines get searched.
    Console(width=console.width if console.is_terminal else 400).print(view)


def status(
    study: Annotated[str | None, Argument(help="A study. Without one, all that runs in the store.")] = None,
    store: options.StoreFolder = None,
    settings: options.Settings = None,
    null: options.Null = False,
    report: Annotated[bool, Option("--report", help="Report the seeds that are done so far.")] = False,
    out: Annotated[Path | None, Option(help="The run's --out.", show_default="runs/NAME")] = None,
) -> None:
    """Show what is done, running, queued and failed, here or on a cluster."""
    from rich.console import Console

    from forklab.executors.display import describe_status
    from forklab.runner import api
    from forklab.store.store import Store

    plan = api.plan(study, store=store, set=options.parse_settings(settings), null=null) if study else None
    if plan and (plan.study.file.until or plan.study.larger):
        from forklab.runner.looks import current_plan

        plan = current_plan(plan)
    Console().print(describe_status(Store(store), plan))
    if report:
        from forklab.runner.looks import write_interim

        if plan is None:
            raise InputError("--report needs a study, as in `forklab status study.yaml --report`.")
        if not plan.pending:
            echo("Nothing is left to compute, so `forklab run` gives the final report.")
            return
        written = write_interim(plan, (out or Path("runs", plan.study.file.name)).absolute())
        echo(f"Interim report: {written}" if written else "No seed is done in every arm yet.")


def gpu_check(
    small: Annotated[bool, Option("--small", help="Time a tiny model, on any device.")] = False,
    peak_tflops: Annotated[
        float | None, Option(min=1e-6, help="The device's dense bf16 peak.", show_default="the card's")
    ] = None,
    parts: Annotated[str, Option(help=f"With commas: {', '.join(PARTS)}; or all.")] = ",".join(DEFAULT_PARTS),
    seeds: Annotated[int, Option(min=1, help="The seeds of the part `study`.")] = STUDY_SEEDS,
    targets: Annotated[
        bool, Option("--targets", help="In place of the parts, measure forklab's targets for an H100.")
    ] = False,
) -> None:
    """Check a GPU's numbers, and time a random 1.5B OLMo 2 beside TRL with Liger. Needs no network."""
    chosen = parse_parts([parts])
    if targets and (tuple(chosen), seeds) != (DEFAULT_PARTS, STUDY_SEEDS):
        raise InputError("--targets has its own parts and seeds. Remove --parts and --seeds, or --targets.")

    from forklab.gpu_check.check import check_device
    from forklab.gpu_check.generated import OLMO_2_1B, SMALL
    from forklab.gpu_check.targets import check_targets
    from forklab.model.device import choose_compute

    device = choose_compute().device
    if device != "cuda" and not small:
        raise InputError("No CUDA device is visible. Add --small to run the checks on this machine anyway.")
    shape, say = SMALL if small else OLMO_2_1B, partial(print, file=sys.stderr)
    if targets:
        result = check_targets(device, shape, peak_tflops, say)
    else:
        result = check_device(device, shape, peak_tflops, chosen, seeds, say)
    print(json.dumps(result, indent=2))
    if not result["passed"]:
        raise NodeError("a check failed on this device, as shown above. Do not trust its results.")
