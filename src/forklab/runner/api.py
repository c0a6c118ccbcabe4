"""`forklab.run` and `forklab.plan`."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from forklab.errors import InputError, suggest
from forklab.executors.machine import machine_for
from forklab.executors.worker import leading, under_torchrun
from forklab.planning.inputs import check_inputs
from forklab.planning.pins import Pins
from forklab.planning.plan import Plan, make_plan
from forklab.planning.plan_view import plan_html
from forklab.runner.rerun import open_study
from forklab.runner.study import EXECUTORS, run_study
from forklab.store.store import Store
from forklab.study.load import StudyLike

if TYPE_CHECKING:
    from forklab.report.notebook import StudyResults


class StudyPlan(Plan):
    """A plan that a notebook can show."""

    def _repr_html_(self) -> str:
        return plan_html(self, machine_for(self))


def run(
    study: StudyLike,
    *,
    out: str | Path | None = None,
    store: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    jobs_per_gpu: int | None = None,
    ranks: int = 1,
    executor: str = "local",
    null: bool = False,
    quiet: bool = False,
    update_pins: bool = False,
) -> "StudyResults":
    """Run a study file, a bundled study by name, a mapping with a file's contents, or an output folder.

    Bad input raises `InputError` before any training. A node that fails stops only its descendants,
    and is listed in the result's `failures`.
    """
    if ranks < 1 or (jobs is not None and jobs < 1):
        raise InputError("jobs and ranks must be at least 1.")
    if jobs_per_gpu is not None and jobs_per_gpu < 1:
        raise InputError("jobs_per_gpu must be at least 1.")
    if jobs_per_gpu and (executor != "local" or under_torchrun()):
        raise InputError("--jobs-per-gpu works with the local executor only, without torchrun. Remove it.")
    if executor not in EXECUTORS:
        raise InputError(f"There is no executor '{executor}'. {suggest(executor, EXECUTORS)}")
    loaded = open_study(study, set, null, Store(store))
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
    folder = Path(out or Path("runs", loaded.file.name))
    if under_torchrun():
        executor, jobs, ranks = "local", 1, 1
    with leading() if under_torchrun() else nullcontext():
        if update_pins:
            Pins(loaded, Store(store)).update()
        results = run_study(
            loaded, folder, Store(store), console, EXECUTORS[executor], jobs, ranks, jobs_per_gpu
        )
    console.print(f"Report: {(folder / 'report.html').absolute()}", soft_wrap=True)
    return results


def plan(
    study: StudyLike,
    *,
    store: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    null: bool = False,
    update_pins: bool = False,
) -> Plan:
    """The study's nodes, and which are cached. Trains nothing, and downloads no data or weights."""
    loaded = open_study(study, set, null, Store(store))
    if update_pins:
        Pins(loaded, Store(store)).update()
    made = make_plan(loaded, Store(store))
    check_inputs(made)
    if loaded.search:
        from forklab.runner.looks import current_search

        made = current_search(made)
    return StudyPlan(*(getattr(made, field.name) for field in fields(Plan)))
