"""The plan as people read it: the tree, where the arms differ, what is cached, and the cost."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from html import escape
from io import StringIO
from itertools import chain
from typing import Any

from rich.console import Console, Group
from rich.text import Text
from rich.tree import Tree

from forklab.evals.base import evals_of
from forklab.nodes.node import Node
from forklab.planning.data_cost import describe_data_cost, sampling_advice
from forklab.planning.estimate import StudyCost, stage_estimate, study_cost
from forklab.planning.graph import ArmGraph
from forklab.planning.ladder import describe_ladder, larger_plans
from forklab.planning.looks import largest_plan, with_seeds
from forklab.planning.plan import Plan
from forklab.planning.timing import Machine, forecast
from forklab.redaction import redact_value, redact_words
from forklab.store.store import Manifest
from forklab.study.arms import BASE, differences
from forklab.study.checkpoints import TRAIN
from forklab.study.code import Code, Command
from forklab.study.spec import format_bytes, format_count
from forklab.wording import counted, duration, percent, some

_MOST_ARMS_SHOWN = 48
_MOST_LINES_IN_A_NOTEBOOK = 40


def describe_plan(plan: Plan, machine: Machine = Machine()) -> Group:  # noqa: B008
    file, cost, largest = plan.study.file, study_cost(plan), largest_plan(plan)
    first = plan.study.seeds()
    seeds = ", ".join(map(str, first)) if len(first) <= 10 else f"{len(first)} in all"
    title = f"{file.name}: {counted(len(plan.arms), 'arm')}, seeds {seeds}"
    if file.search:
        title = f"{file.name}: a search for the mix of {file.search.stage}, against the written mix"
    lines: list[Any] = [Text(title, "bold"), *_trees(plan)]
    if len(plan.study.fixed_arms()) > _MOST_ARMS_SHOWN:
        lines.append(Text(f"… and {len(plan.arms) - _MOST_ARMS_SHOWN} more arms"))
    lines += [Text(""), *map(Text, _differences(plan)), Text(""), *map(Text, _totals(plan, cost, machine))]
    lines += map(Text, _later_looks(largest, machine))
    larger = list(larger_plans(plan))
    lines += map(Text, describe_ladder(plan, larger))
    cautions = (line for each in (plan, *(whole for whole, _ in larger)) for line in _cautions(each))
    lines += [Text(line, "yellow") for line in dict.fromkeys(cautions)]
    largest = largest_plan(larger[-1][1]) if larger else largest
    return Group(*lines, *idle_warnings(plan), *filter(None, [disk_warning(largest)]))


def _search_lines(plan: Plan) -> Iterator[str]:
    search, state, seeds = plan.study.file.search, plan.study.search, plan.study.file.seeds
    assert search and state
    yield (
        f"With seed {seeds[0]}, it tries {search.runs} mixes of {some(state.sources, 8)} in up to 3 rounds, "
        f"and repeats the control twice. If the fit is trusted, the best mix meets the control on "
        f"{counted(len(seeds) - 1, 'fresh seed')}."
    )
    if state.ended:
        yield "All its rounds are in the store."
    else:
        yield "The sums below are for all of that, with equal shares for the mixes not yet proposed."


def plan_html(plan: Plan, machine: Machine) -> str:
    """A long plan loses its middle, since the cost and the cautions stand at its end."""
    text, half = StringIO(), _MOST_LINES_IN_A_NOTEBOOK // 2
    Console(file=text, width=110, color_system=None, force_jupyter=False).print(describe_plan(plan, machine))
    lines = text.getvalue().splitlines()
    if len(lines) > 2 * half + 1:
        lines[half:-half] = [f"… {len(lines) - 2 * half} more lines, which `forklab plan` shows"]
    return "<pre>" + escape("\n".join(lines)) + "</pre>"


def disk_warning(largest: Plan) -> Text | None:
    """`largest` is the plan of the last look, which must fit on the disk too."""
    cost = study_cost(largest)
    if cost.disk <= cost.free_disk:
        return None
    when = f" by the last look, at {len(largest.study.seeds())} seeds" if largest.study.file.until else ""
    return Text(
        f"Warning: this would fill the disk: it needs about {format_bytes(cost.disk)}{when}, and "
        f"{format_bytes(cost.free_disk)} is free. {_setting_that_fits(largest)} Or name another --store, "
        "or free some with `forklab store release` and `forklab store gc`.",
        "bold red",
    )


def _setting_that_fits(largest: Plan) -> str:
    file = largest.study.file
    lean = replace(largest, study=replace(largest.study, file=file.model_copy(update={"keep": "final"})))
    keep = [] if file.keep == "final" else ["`keep: final`"]
    fewer = (
        (
            with_seeds(lean, dict.fromkeys(lean.study.seed_counts, seeds)),
            [*keep, f"`until.max_seeds: {seeds}`"],
        )
        for seeds in reversed(file.looks()[:-1])
    )
    for smaller, settings in chain([(lean, keep)], fewer):
        if (cost := study_cost(smaller)).disk <= cost.free_disk:
            return f"With {' and '.join(settings)} it needs {format_bytes(cost.disk)}, which fits."
    return f"Even with `keep: final` it needs {format_bytes(cost.disk)} at its first seeds, so use fewer."


def replay_notices(plan: Plan) -> Iterator[str]:
    """For the optimiser states that a stage did not store, or that were deleted since."""
    names = []
    for key, spec in plan.replays.items():
        if any(
            plan.nodes[k].kind == "optimiser" for k in (key, *spec.stored_on_the_way()) if k in plan.pending
        ):
            names.append(spec.name + (f" up to step {spec.stop_at}" if spec.stop_at else ""))
    for name, count in Counter(names).items():
        yield (
            f"The store lacks the optimiser state that a later stage carries, so {name} is trained again "
            f"to get it ({counted(count, 'run')}). Its stored weights and scores stay."
        )


def _trees(plan: Plan) -> list[Tree]:
    """Arms share a branch for as long as they share its nodes."""
    graphs = plan.arms[: min(len(plan.study.fixed_arms()), _MOST_ARMS_SHOWN)]
    users: dict[str, list[str]] = {}
    for graph in graphs:
        for key in set(next(iter(graph.checkpoints.values())).values()):
            users.setdefault(key, []).append(graph.arm.name)
    manifests = (plan.store.manifest(key) for key in plan.store.stored_keys() if key.startswith("stage"))
    earlier = {manifest.label: manifest for manifest in manifests if manifest}
    roots, branches = [], dict[str, Tree]()
    for graph in graphs:
        keys = next(iter(graph.checkpoints.values()))
        if graph.arm.runs and keys[TRAIN] not in branches:
            roots.append(branches.setdefault(keys[TRAIN], Tree(_runs_line(graph))))
        elif not graph.arm.runs and keys[BASE] not in branches:
            title = f"base: {graph.arm.recipe.base.describe()}"
            title += ", one for each seed" if graph.variants else ""
            if graph.base.parameters:
                title += f", about {format_count(graph.base.parameters)} parameters"
                if (active := graph.base.active_parameters) < graph.base.parameters:
                    title += f" ({format_count(active)} active)"
            roots.append(branches.setdefault(keys[BASE], Tree(Text(title))))
        for name in (name for name in graph.stages if keys[name] not in branches):
            parent = keys[graph.arm.parent(name)]
            if graph.stages[name].stage.skip:
                branches[keys[name]] = branches[parent]
            else:
                label = _stage_line(plan, graph, name, earlier)
                if users[keys[name]] != users[parent]:
                    label = Text.assemble((f"[{some(users[keys[name]], 3)}] ", "bold cyan"), label)
                branches[keys[name]] = branches[parent].add(label)
    return roots


def _runs_line(graph: ArmGraph) -> Text:
    runs = {run.name: run for run in graph.arm.runs.values()}.values()
    steps = sorted({step for run in runs for step in run.steps})
    facts = [f"{counted(sum(len(run.steps) for run in runs), 'checkpoint')} of {counted(len(runs), 'run')}"]
    if len(steps) > 1:
        facts.append(f"steps {steps[0]} to {steps[-1]}")
    if graph.base.parameters:
        facts.append(f"about {format_count(graph.base.parameters)} parameters")
    return Text.assemble(
        (TRAIN, "bold"), f": {graph.stages[TRAIN].stage.describe_data()}, {', '.join(facts)}"
    )


def _stage_line(plan: Plan, graph: ArmGraph, name: str, earlier: dict[str, Manifest]) -> Text:
    planned = graph.stages[name]
    stage, cost = planned.stage, stage_estimate(plan, graph, planned)
    facts = [
        f"{stage.kind} {'on' if stage.seeded else 'of'} {stage.describe_data()}"
        if stage.describe_data()
        else stage.kind
    ]
    facts += [f"from step {stage.at_step}"] if stage.at_step else []
    facts += [f"carries {' + '.join(stage.carried())}"] if stage.carried() else []
    facts += [counted(planned.steps, "step")] if planned.steps else []
    if cost.tokens:
        facts.append(f"{'' if cost.exact else 'about '}{format_count(cost.tokens)} tokens")
    facts += [f"{passes:.2g} passes over {source}" for source, passes in cost.passes.items()]
    keys = list(dict.fromkeys(keys[name] for keys in graph.checkpoints.values()))
    if stage.shared:
        facts.append("shared" if stage.shared == 1 else f"{counted(len(keys), 'run')} that the seeds share")
    missing = [plan.nodes[key] for key in keys if key in plan.pending]
    status = (" (cached)", "green")
    if missing:
        status = (f" ({len(missing)} of {len(keys)} to train: {_reason(plan, missing[0], earlier)})", "dim")
    return Text.assemble((name, "bold"), f": {', '.join(facts)}", status)


def _reason(plan: Plan, node: Node, earlier: dict[str, Manifest]) -> str:
    if node.key in plan.stored:
        return "its weights were deleted"
    if plan.store.path(node.key).exists():
        return "damaged"
    if (plan.store.work(node.key) / "checkpoints").exists():
        return "resumes"
    if node.label not in earlier:
        return "new"
    old, new = earlier[node.label].identity, redact_value(node.identity)
    changed = [name for name in new if name != "settings" and old.get(name) != new[name]]
    old, new = old["settings"], new["settings"]
    changed += [name for name in old | new if old.get(name) != new.get(name)]
    return f"{some(changed, 3)} changed" if changed else "new"


def _differences(plan: Plan) -> Iterator[str]:
    if plan.study.search:
        yield from _search_lines(plan)
        return
    arms = {arm.name: arm for arm in plan.study.arms}
    for arm in (arm for arm in plan.study.arms[:_MOST_ARMS_SHOWN] if arm.control):
        changes = list(differences(arm, arms[arm.control or ""]))
        listed = "; ".join(f"{place}.{key}: {theirs} → {ours}" for place, key, theirs, ours in changes)
        places = len({change[0] for change in changes})
        several = f" ({places} places)" if places > 1 else ""
        yield f"{arm.name} differs from {arm.control} in {listed or 'nothing'}{several}"


def _totals(plan: Plan, cost: StudyCost, machine: Machine) -> Iterator[str]:
    everything = Counter(node.kind for node in plan.nodes.values())
    pending = Counter(node.kind for node in plan.pending.values())
    counts = (f"{pending[kind]} of {everything[kind]} {kind}s" for kind in ("stage", "eval"))
    yield f"To compute: {', '.join(counts)}."
    if plan.pending:
        tokens, hours = format_count(cost.tokens), _gpu_hours(cost)
        if plan.stages or not plan.study.file.checkpoints:
            yield f"Training: up to about {tokens} tokens and {cost.flops:.2g} FLOPs, or {hours}."
        yield _time_here(plan, cost, machine)
        yield from describe_data_cost(plan)
        yield f"Disk: about {format_bytes(cost.disk)} more; {format_bytes(cost.free_disk)} is free."
    if cost.unknown:
        yield f"The cost of {some(cost.unknown, 3)} is unknown, and left out of these sums."


def _later_looks(largest: Plan, machine: Machine) -> Iterator[str]:
    if (until := largest.study.file.until) is None:
        return
    looks, limit = largest.study.file.looks(), f", or {until.minutes:g} minutes" if until.minutes else ""
    yield (
        f"\nThat is the least: the first of the looks at {', '.join(map(str, looks))} seeds. "
        f"The most is {looks[-1]} seeds in every arm{limit}:"
    )
    yield from _totals(largest, study_cost(largest), machine)


def _gpu_hours(cost: StudyCost) -> str:
    hours = f"{cost.gpu_hours:,.0f}" if cost.gpu_hours >= 10 else f"{cost.gpu_hours:.2g}"
    return f"{hours if cost.gpu_hours >= 0.01 else 'under 0.01'} GPU-hours on H100s"


def _time_here(plan: Plan, cost: StudyCost, machine: Machine) -> str:
    time = forecast(plan, cost, machine)
    device = counted(machine.gpus, "GPU") if machine.gpus else "the CPU"
    if time.timed >= 0.9:
        basis = "from earlier nodes on this machine"
    elif time.timed >= 0.1:
        basis = f"{percent(time.timed)} from earlier nodes on this machine, and the rest by a rough rule"
    else:
        basis = "by a rough rule, until similar nodes have run here"
    caveat = " Evals that have not run here may add to that." if time.untimed_evals else ""
    if any(work.guessed for work in cost.stages.values()):
        caveat += " Rows count as long until they are tokenized, so short ones take less."
    jobs = counted(machine.jobs, "job")
    return f"Time here: about {duration(time.seconds)} with {jobs} on {device}, {basis}.{caveat}"


def idle_warnings(plan: Plan) -> list[Text]:
    found = (
        f"In {name}, {reason}."
        for graph in plan.arms
        for name, stage in graph.arm.recipe.stages.items()
        if not stage.skip
        for reason in stage.idle_settings(
            stage.model_dump(mode="json", exclude_unset=True) | {"steps": graph.stages[name].steps}
        )
    )
    return [
        Text(line, "yellow") for line in dict.fromkeys([*found, *_unreplicated(plan), *_unequal_mixes(plan)])
    ]


def _unequal_mixes(plan: Plan) -> Iterator[str]:
    if asked := plan.study.file.ablate or plan.study.file.search:
        stage = plan.arms[0].stages[asked.stage].stage
        if "batch_tokens" in type(stage).model_fields and not getattr(stage, "batch_tokens", None):
            yield (
                f"In {asked.stage}, a mix with longer rows gets more tokens. To compare the mixes at equal "
                "tokens, give `batch_tokens` in place of `batch_size`."
            )


def _unreplicated(plan: Plan) -> Iterator[str]:
    runs: dict[str, set[str]] = {}
    counts: dict[str, set[int]] = {}
    for graph in plan.arms if plan.study.file.contrasts and len(plan.study.seeds()) > 1 else ():
        for name, planned in graph.stages.items():
            if planned.stage.shared > 1:
                counts.setdefault(name, set()).add(planned.stage.shared)
            if planned.stage.shared == 1 and planned.stage.seeded:
                runs.setdefault(name, set()).update(keys[name] for keys in graph.checkpoints.values())
    if differing := [name for name, keys in runs.items() if len(keys) > 1]:
        yield (
            f"The arms have different runs of {differing[0]}, and only one each. Contrasts between them will "
            "get no verdict, however many seeds follow. Give that stage several runs, as with `shared: 5`."
        )
    for name, each in counts.items():
        if (common := math.gcd(*each)) < min(each):
            yield (
                f"The arms deal their seeds over {some(sorted(each))} runs of {name}. Seeds that share a run "
                f"in any arm count as one, which can leave {counted(common, 'replicate')}. Give every arm "
                "the same `shared`."
            )


def _cautions(plan: Plan) -> Iterator[str]:
    if plan.unresolved:
        yield f"Keys unresolved until a run fetches: {', '.join(plan.unresolved)}."
    yield from plan.study.checkpoint_notes
    yield from replay_notices(plan)
    for graph in plan.arms:
        sizes = {own.base.parameters for own in graph.by_base()}
        tokenizers = {own.base.tokenizer_files for own in graph.by_base()} - {None}
        if len(sizes) > 1 or len(tokenizers) > 1:
            yield "The seeds' bases differ in size, tokenizer or template, so the intervals cover that too."
            break
    yield from sampling_advice(plan)
    recipes = [arm.recipe for arm in plan.study.arms]
    stages = [stage for recipe in recipes for stage in recipe.stages.values()]
    commands = (" ".join(redact_words(stage.words())) for stage in stages if isinstance(stage, Command))
    for command in dict.fromkeys(commands):
        yield f"This study runs a command: {command}"
    if vllm := plan.study.file.vllm:
        served = [name for name, spec in evals_of(plan.study.file).items() if spec.reply_tokens()]
        command = " ".join(redact_words([*vllm.command, "serve", "CHECKPOINT", *vllm.args]))
        yield f"This study runs a command to sample for {', '.join(served) or 'none of its evals'}: {command}"
    settings = [part for spec in (*stages, *plan.study.file.evals.values()) for part in spec.nested()]
    for function in dict.fromkeys(value.function for value in settings if isinstance(value, Code)):
        yield f"This study imports code: {function}"
    bases = (graph.arm.recipe.base for graph in plan.by_base)
    for model in dict.fromkeys(base.model for base in bases if base.trust_remote_code):
        yield f"This study runs the code that comes with the model {model}."
