"""A whole run: plan, compute what is missing, and write the results."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from forklab.errors import InputError
from forklab.executors.bundles import late_models, run_on_slurm
from forklab.executors.display import Display
from forklab.executors.local import run_locally
from forklab.executors.scheduler import Scheduler, StudyWork
from forklab.executors.slurm import check_slurm
from forklab.executors.worker import WarmWorkers
from forklab.model.pickled import refuse_pickled
from forklab.nodes.evals import EvalSpec, JudgeSpec, reopen_judge
from forklab.nodes.node import Node, Outcome, result_of
from forklab.nodes.stage import StageResult, StageSpec
from forklab.planning.inputs import check_inputs
from forklab.planning.ladder import larger_plans
from forklab.planning.looks import finished_seeds, largest_plan, refuse_changed_inputs
from forklab.planning.plan import Plan, make_plan
from forklab.planning.plan_view import disk_warning, idle_warnings, replay_notices
from forklab.planning.search import sizing_plan
from forklab.runner.rerun import study_record
from forklab.runner.tracking import open_trackers, tracking
from forklab.store.claims import keep_for, live_run
from forklab.store.disk import output_advice, store_advice, try_writing, writing_output, writing_store
from forklab.store.outputs import check_folder, remove_results
from forklab.store.store import Store
from forklab.store.upkeep import prune_weights
from forklab.study.load import Study
from forklab.text.model_files import with_bases
from forklab.wording import counted, some

if TYPE_CHECKING:
    from forklab.report.notebook import StudyResults


@dataclass(frozen=True)
class Executor:
    run: Callable[[StudyWork], None]
    check: Callable[[], None] = lambda: None  # Raises `InputError` if the executor cannot be used here.


EXECUTORS = {"local": Executor(run_locally), "slurm": Executor(run_on_slurm, check_slurm)}


def run_study(
    study: Study,
    out: Path,
    store: Store,
    console: Console,
    executor: Executor,
    jobs: int | None,
    ranks: int,
    jobs_per_gpu: int | None = None,
) -> "StudyResults":
    executor.check()
    check_folder(out)
    read_only = _open_store(store)
    outcomes: dict[str, Outcome] = {}
    trackers = open_trackers(study, out, console)
    earlier: Plan | None = None
    for note in study.checkpoint_notes:
        console.print(note, style="yellow", markup=False, soft_wrap=True)

    with writing_store(store.root), ExitStack() as running, closing(WarmWorkers()) as workers:
        if study.search:
            from forklab.runner.search import describe_round, start_search

            # The limit on passes needs the size of every source, so they are read before any mix is proposed.
            sizing = sizing_plan(study, store, fetch=True)
            check_inputs(sizing)
            _check_plan(sizing, read_only)
            if sizing.pending:
                run_name = running.enter_context(live_run(store, sizing.nodes))
                outcomes |= _compute(sizing, console, executor, jobs, ranks, jobs_per_gpu, workers, run_name)
            study = start_search(sizing, study, outcomes)
            console.print(describe_round(study))
        while True:
            diverged = frozenset(key for key, outcome in outcomes.items() if not outcome.ok)
            plan = replace(make_plan(study, store, fetch=True), diverged=diverged)
            if earlier:
                refuse_changed_inputs(earlier, plan)
            else:
                check_inputs(plan)
                _check_larger_sizes(plan, console)
            _check_plan(plan, read_only)
            run_name = "" if read_only else running.enter_context(live_run(store, plan.nodes))
            for key, node in plan.nodes.items():
                if node.kind == JudgeSpec.kind and not read_only and key not in outcomes:
                    reopen_judge(store, key)
            _check_tools(plan)
            _check_weights(plan)
            _make_folder(out)
            if not read_only:
                # This is done at the start too, so that an interrupted run keeps what it finished.
                keep_for(store, out, plan.nodes, plan.kept, finished=False)
                prune_weights(store, plan.disposable - _inputs_of(plan.pending.values()), run_name)
            if not earlier and plan.pending and (warning := disk_warning(largest_plan(plan))):
                console.print(warning)
            with _reporting_interruption(plan, out, console), tracking(trackers, plan):
                if plan.pending:
                    outcomes |= _compute(
                        plan, console, executor, jobs, ranks, jobs_per_gpu, workers, run_name
                    )
            if _has_new_snapshots(plan):
                earlier = plan
                continue

            # These are imported late, so that bad input is reported without waiting for them.
            from forklab.report.output import write_output
            from forklab.runner.collect import collect
            from forklab.runner.ladder import promotion_notice
            from forklab.runner.looks import INTERIM, after_look

            records = collect(plan, outcomes)
            if not isinstance(decision := after_look(plan, records), Study):
                break
            if decision.search or decision.rung != study.rung:
                console.print(describe_round(decision) if decision.search else promotion_notice(decision))
                study, earlier = decision, plan
                continue
            growing = [arm for arm, seeds in decision.seed_counts.items() if seeds > study.seed_counts[arm]]
            now, then = len(study.seeds()), len(decision.seeds())
            where = "" if decision.doublings == study.doublings else ", on new runs of the shared stages"
            console.print(f"Undecided with {now} seeds, so going on to {then} in {some(growing)}{where}.")
            study, earlier = decision, plan

        workers.close()
        if read_only:
            console.print(f"{store.root} cannot be written, so it gets no record that {out} needs its nodes.")
        from forklab.runner.token_losses import token_losses

        losses, record = tuple(token_losses(plan, records.items)), study_record(plan, out)
        design = replace(records.design, stopping=decision, token_losses=losses, study=record)
        with writing_output(out, "The results are in the store, so nothing will be trained again."):
            results = write_output(replace(records, design=design), out)
            remove_results(out / INTERIM)
        # What a failed node reads stays for the next try.
        failed = (
            plan.nodes[key] for key, outcome in outcomes.items() if not outcome.ok and key in plan.nodes
        )
        weights = plan.kept | _inputs_of(failed)
        if not read_only:
            sizes = [*plan.smaller, plan]
            weights = weights.union(*(size.kept for size in sizes))
            keep_for(store, out, {key for size in sizes for key in size.nodes}, weights)
    # Another run may have been alive, and kept these, when their last reader finished.
    if not read_only:
        prune_weights(store, plan.disposable - weights)
    return results


def _has_new_snapshots(plan: Plan) -> bool:
    """Whether a command has just saved checkpoints, which only a later plan can know of."""
    new = (key for key, spec in plan.stages.items() if spec.stage.own_snapshots and key not in plan.stored)
    results = (result_of(plan.store.find(key), StageResult) or StageResult() for key in new)
    return any(not saved["is_end"] for result in results for saved in result.get("saved", ()))


def _inputs_of(nodes: Iterable[Node]) -> set[str]:
    return {key for node in nodes for key in node.inputs.values()}


def _check_plan(plan: Plan, read_only: str | None) -> None:
    if plan.unresolved:
        raise InputError(
            f"Cannot get {', '.join(plan.unresolved)} from the Hub. "
            "Check the name and the network, or use local copies."
        )
    if read_only and plan.pending:
        raise InputError(f"{counted(len(plan.pending), 'node')} of the study must be computed. {read_only}")


def _check_larger_sizes(plan: Plan, console: Console) -> None:
    """A ladder must not find after hours that a larger size cannot run."""
    for whole, chosen in larger_plans(plan, fetch=True):
        _check_plan(whole, None)
        if chosen.pending:
            _check_tools(whole)
            _check_weights(whole)
            if warning := disk_warning(largest_plan(chosen)):
                console.print(warning)


@contextmanager
def _reporting_interruption(plan: Plan, out: Path, console: Console) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if all(finished_seeds(plan).values()):
            console.print("Writing a report of the seeds that are done. Press Ctrl-C again to skip it.")

            from forklab.runner.looks import write_interim

            with writing_output(out):
                console.print(f"Interim report: {write_interim(plan, out.absolute())}", soft_wrap=True)
        raise


def _open_store(store: Store) -> str | None:
    """Advice if the store cannot be written. A study that is fully cached can still run from it."""
    try:
        store.create()
        try_writing(store.root / "runs")
    except InputError:
        if not (store.root / "nodes").is_dir():
            raise
        return (
            f"The store {store.root} lacks folders that cannot be made. Copy it, and name that with --store."
        )
    except OSError as error:
        return store_advice(error, store.root) or f"Cannot write to the store {store.root}: {error}."
    return None


def _compute(
    plan: Plan,
    console: Console,
    executor: Executor,
    jobs: int | None,
    ranks: int,
    jobs_per_gpu: int | None,
    workers: WarmWorkers,
    run_name: str,
) -> dict[str, Outcome]:
    scheduler, display = Scheduler(plan.pending), Display(console, plan)
    for warning in idle_warnings(plan):
        console.print(warning)
    for notice in replay_notices(plan):
        console.print(notice, style="yellow", markup=False, soft_wrap=True)

    def finished(node: Node, outcome: Outcome) -> None:
        if outcome.status == "bad_input":
            raise InputError(f"{plan.study.document.name}: {outcome.message}")
        display.finish(node, outcome)
        scheduler.finish(node.key, outcome)
        for key in node.parts if outcome.ok else ():
            plan.store.discard(key)
        # A stage that is trained again also writes the snapshots that nothing reads any more.
        passed = node.spec.stored_on_the_way() if isinstance(node.spec, StageSpec) else ()
        done = plan.disposable & {node.key, *node.inputs.values(), *passed}
        prune_weights(plan.store, [key for key in done if not scheduler.still_read(key)], run_name)

    with display.showing():
        work = plan.store, plan.study.folder, scheduler, display.start, finished, display.note, workers
        executor.run(StudyWork(*work, plan, display.announce, jobs, ranks, jobs_per_gpu))
    return scheduler.outcomes


def _check_tools(plan: Plan) -> None:
    """Checks that what pending stages and judges call is there, so that none fails for it after hours."""
    for graph in plan.by_base:
        for name, planned in graph.stages.items():
            stage = planned.stage
            if stage.skip or not any(keys[name] in plan.pending for keys in graph.checkpoints.values()):
                continue
            try:
                stage.check_tools(plan.study.folder, graph.base.config)
            except InputError as error:
                raise plan.study.document.error(("stages", name), str(error)) from None
    for vllm in {node.spec.vllm for node in plan.pending.values() if isinstance(node.spec, EvalSpec)}:
        try:
            if vllm:
                vllm.check_tools(plan.study.folder)
        except InputError as error:
            raise plan.study.document.error(("vllm",), str(error)) from None
    judges = {
        (cell.eval, ending): node.spec.judge
        for cell in plan.evals.cells
        for ending, key in cell.judges.items()
        if (node := plan.pending.get(key)) and isinstance(node.spec, JudgeSpec)
    }
    for (name, _), judge in judges.items():
        try:
            judge.check_tools(plan.study.folder)
        except InputError as error:
            raise plan.study.document.error(("evals", name), str(error)) from None


def _check_weights(plan: Plan) -> None:
    """Published stages, judges and later looks' bases are loaded late, so they are checked first."""
    models = late_models(plan)
    for model in sorted(models, key=str):
        from forklab.model.load import check_loads

        check_loads(*model)
    if plan.pending and plan.study.file.until and any(graph.variants for graph in plan.arms):
        bases = (graph.base.spec for graph in largest_plan(plan).by_base)
        models |= {(spec.location, spec.revision) for spec in bases if spec.location}
    for model in models:
        refuse_pickled(*with_bases(*model)[-1])


def _make_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the output folder {out}: {error.strerror}. Name another with --out."
        ) from None
    try:
        try_writing(out)
    except OSError as error:
        raise InputError(output_advice(error, out) or f"Cannot write to {out}: {error}.") from None
