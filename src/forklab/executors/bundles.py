"""A study on Slurm: a job to train each stage, a job to measure it, and jobs for large sources.

Smaller preparation runs on the login node, which also downloads what the jobs would read from the Hub.
"""

from functools import partial
from graphlib import TopologicalSorter

from forklab.executors.local import run_here
from forklab.executors.machine import allocate
from forklab.executors.scheduler import StudyWork
from forklab.executors.slurm import Bundle, run_bundles
from forklab.nodes.evals import EvalSpec, JudgeSpec
from forklab.nodes.node import Node
from forklab.nodes.saved import model_folder
from forklab.nodes.stage import SnapshotSpec, StageSpec
from forklab.planning.plan import Plan
from forklab.store.keys import digest_of
from forklab.study.spec import ModelSpec
from forklab.study.stages import Resources
from forklab.text.model_files import with_bases
from forklab.wording import counted, some


def run_on_slurm(work: StudyWork) -> None:
    plan, scheduler = work.plan, work.scheduler
    data_first = any(is_data_job(plan, node) for node in plan.pending.values())
    order = ", and training is submitted once the data is ready" if data_first else ""
    work.announce(f"on Slurm; its jobs go on if this process ends{order}")
    if sources := kept_from_jobs(plan):
        work.note(
            f"The jobs are offline, so this machine reads {some(sources)} from the Hub, "
            f"{counted(work.jobs or 1, 'part')} at a time; keep it running until training is submitted. "
            "`forklab plan` gives the CPU time. To go faster, raise --jobs, or name a partition that has "
            "the network in `data_resources`."
        )
    follow = partial(run_bundles, work, ranks=work.ranks, max_jobs=plan.study.file.resources.max_jobs)
    large: list[Node] = []

    def take_small() -> Node | None:
        while (node := scheduler.take(training=False)) and is_data_job(plan, node):
            large.append(node)
        return node

    while True:
        # A login node is shared, so the preparation there takes one process unless the user asks for more.
        run_here(work, take_small, allocate(plan, work.jobs or 1, 1))
        work.workers.close()  # They would hold the login node's memory for as long as the jobs take.
        if not large:
            break
        follow(bundle_data(plan, large))
        large.clear()
    fetch_for_jobs(plan)
    follow(bundle_nodes(plan))


def bundle_nodes(plan: Plan) -> dict[str, Bundle]:
    """The pending nodes that train or measure, by job name, each job after the jobs that it needs."""
    members: dict[str, list[Node]] = {}
    homes: dict[str, str] = {}
    for node in plan.pending.values():
        if not node.spec.prepares:
            homes[node.key] = job_name(plan, node)
            members.setdefault(homes[node.key], []).append(node)
    needs = {
        name: sorted({homes[key] for node in nodes for key in node.inputs.values() if key in homes} - {name})
        for name, nodes in members.items()
    }
    return {
        name: Bundle(name, tuple(members[name]), tuple(needs[name]), _resources(plan, members[name][0]))
        for name in TopologicalSorter(needs).static_order()
    }


def is_data_job(plan: Plan, node: Node) -> bool:
    """Whether the node is preparation that is too large for a login node, and that a job can do."""
    return _is_large(plan, node) and not (_data_resources(plan).offline and _hub_sources(node))


def kept_from_jobs(plan: Plan) -> list[str]:
    """The large sources that jobs would read, if only they could reach the Hub."""
    nodes = (node for node in plan.pending.values() if _is_large(plan, node) and not is_data_job(plan, node))
    return list(dict.fromkeys(name for node in nodes for name in _hub_sources(node)))


def bundle_data(plan: Plan, nodes: list[Node]) -> dict[str, Bundle]:
    """A job for each node. The nodes' inputs must be done."""
    names = {job_name(plan, node): node for node in nodes}
    return {name: Bundle(name, (node,), (), _data_resources(plan)) for name, node in names.items()}


def job_name(plan: Plan, node: Node) -> str:
    if node.spec.prepares:
        return f"forklab-data-{digest_of([str(plan.store.root), node.key])[:12]}"
    work = "train" if isinstance(node.spec, StageSpec) else "eval"
    return f"forklab-{work}-{digest_of([str(plan.store.root), _stage_of(plan, node).key])[:12]}"


def _stage_of(plan: Plan, node: Node) -> Node:
    """The stage, or the base, that a node trains or measures."""
    if isinstance(node.spec, SnapshotSpec):
        return plan.nodes[node.identity["stage"]]
    measured = node.inputs.get("replies") or node.inputs.get("model")
    return _stage_of(plan, plan.nodes[measured]) if measured else node


def _is_large(plan: Plan, node: Node) -> bool:
    return bool(node.spec.is_part or node.parts) and plan.study.file.data_resources != "local"


def _hub_sources(node: Node) -> list[str]:
    return [source.name for source in node.spec.sources_read() if source.settings.on_hub()]


def _data_resources(plan: Plan) -> Resources:
    own, common = plan.study.file.data_resources, plan.study.file.resources
    assert own != "local"
    # Having no network is a fact about the study's partition, and says nothing about another.
    offline = common.offline if own.partition in (None, common.partition) else None
    kept = Resources(partition=common.partition, account=common.account, offline=offline, slurm=common.slurm)
    return _overlaid(kept, own)


def _resources(plan: Plan, node: Node) -> Resources:
    """A stage's resources override the study's. Evals get the study's resources."""
    own = (isinstance(node.spec, StageSpec) and node.spec.stage.resources) or Resources()
    return _overlaid(plan.study.file.resources, own)


def _overlaid(common: Resources, own: Resources) -> Resources:
    return common.model_copy(update=own.model_dump(exclude_none=True) | {"slurm": common.slurm | own.slurm})


def late_models(plan: Plan) -> set[tuple[str, str | None]]:
    """The location and revision of each published checkpoint, judge and reward model that is still needed."""
    stages = [spec for key, spec in plan.stages.items() if key in plan.pending]
    judges = (node.spec.judge for node in plan.pending.values() if isinstance(node.spec, JudgeSpec))
    parts = [part for judge in judges for part in judge.nested()]
    parts += [part for spec in stages for part in spec.stage.nested() if part is not spec.stage]
    return {(spec.location, spec.revision) for spec in stages if spec.location} | {
        (part.model, part.revision) for part in parts if isinstance(part, ModelSpec) and part.loads_model()
    }


def fetch_for_jobs(plan: Plan) -> None:
    """Fills this machine's Hugging Face cache. Call it once the preparation is done."""
    saved = (outside for node in plan.pending.values() for outside in node.outside.values())
    models = late_models(plan) | {(outside.location, outside.revision) for outside in saved}
    for model, revision in sorted(models, key=str):
        for files in with_bases(model, revision):
            model_folder(*files)
    evals = {n.inputs["items"]: n.spec.eval for n in plan.pending.values() if isinstance(n.spec, EvalSpec)}
    for items, eval in evals.items():
        # Reading the items has fetched their data, unless an earlier run read them on another machine.
        if items not in plan.pending:
            eval.fetch(plan.study.folder)
