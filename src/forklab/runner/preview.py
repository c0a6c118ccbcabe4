"""The first rows that a stage trains on, as the model will read them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from forklab.errors import InputError, NodeError, suggest
from forklab.nodes.carry import stage_start
from forklab.nodes.data.tokens import DataResult
from forklab.nodes.dispatch import Job, execute
from forklab.nodes.node import result_of
from forklab.planning.graph import ArmGraph
from forklab.planning.plan import Plan, make_plan
from forklab.store.claims import live_run
from forklab.store.keys import UNRESOLVED
from forklab.store.store import Store
from forklab.study.load import Study
from forklab.text.render import Renderer, Segment
from forklab.text.tokenizer import load_renderer
from forklab.train.first_rows import PreviewInputs
from forklab.train.stage import TrainedStage


@dataclass(frozen=True)
class TextRun:
    """Neighbouring tokens that are all scored or all not. A special token stands by itself."""

    text: str
    scored: bool
    special: bool


@dataclass(frozen=True)
class ShownSequence:
    """A document, a prompt, one side of a pair, or a chat or a part of one."""

    source: str
    step: int | None  # None if the stage ends before it reaches this row.
    part: int
    parts: int  # How many sequences its row has.
    runs: list[TextRun]
    label: str | None = None  # Of an unpaired reply.

    @property
    def text(self) -> str:
        return "".join(run.text for run in self.runs)

    @property
    def scored(self) -> list[str]:
        stretches = groupby(self.runs, key=lambda run: run.scored)
        return ["".join(run.text for run in runs) for scored, runs in stretches if scored]


@dataclass(frozen=True)
class Preview:
    sequences: list[ShownSequence]
    sources: dict[str, DataResult]


def preview_stage(study: Study, store: Store, name: str, arm: str | None, rows: int) -> Preview:
    """Tokenizes the stage's sources into the store, where a run finds them. No weights are loaded."""
    store.create()
    plan = make_plan(study, store, fetch=True)
    graph = _arm(plan, arm)
    if name not in graph.stages:
        raise InputError(f"There is no stage '{name}'. {suggest(name, graph.stages)}")
    planned = graph.stages[name]
    stage = planned.stage
    if stage.skip:
        raise InputError(f"The arm '{graph.arm.name}' skips '{name}'. Choose another with --arm.")
    no_text = InputError(f"'{name}' is a {stage.kind} stage, so forklab prepares no text for it to show.")
    if not (planned.spec and isinstance(stage, TrainedStage)) or stage.source_kind:
        raise no_text
    node = plan.nodes[next(iter(graph.checkpoints.values()))[name]]
    data = (key for role, key in node.inputs.items() if role.startswith(("data:", "earlier:")))
    keys = [graph.base.tokenizer, *data]
    if UNRESOLVED in json.dumps([plan.nodes[key].identity for key in keys]) and plan.unresolved:
        raise InputError(
            f"Cannot get {', '.join(plan.unresolved)} from the Hub. "
            "Check the name and the network, or use local copies."
        )
    with live_run(store, plan.nodes):
        for key in keys:
            _compute(plan, key)
        renderer = load_renderer(store.path(keys[0]), trust_remote_code=planned.spec.trust_remote_code)
        start = stage_start(node, store, renderer, study.folder)
        inputs = PreviewInputs(renderer, start.datasets, start.rng_key, study.folder, start.batch)
        shown = stage.first_rows(inputs, rows)
    if not shown:
        raise no_text
    sequences = [
        ShownSequence(
            row.source, row.step, part, len(row.segments), list(_runs(segment, renderer)), row.label
        )
        for row in shown
        for part, segment in enumerate(row.segments, 1)
    ]
    results = {n: result_of(store.manifest(node.inputs[f"data:{n}"]), DataResult) for n in planned.data}
    return Preview(sequences, {source: result for source, result in results.items() if result})


def _arm(plan: Plan, name: str | None) -> ArmGraph:
    """In a sweep, a name under `arms:` stands for its first point."""
    for graph in plan.arms:
        if name in (None, graph.arm.name, graph.arm.family):
            return graph
    raise InputError(f"There is no arm '{name}'. {suggest(str(name), [g.arm.name for g in plan.arms])}")


def _compute(plan: Plan, key: str) -> None:
    if plan.store.find(key):
        return
    node = plan.nodes[key]
    for needed in node.inputs.values():
        _compute(plan, needed)
    outcome = execute(Job(node, str(plan.store.root), str(plan.study.folder)))
    if outcome.status == "bad_input":
        raise InputError(f"{plan.study.document.name}: {outcome.message}")
    if not outcome.ok:
        raise NodeError(f"{node.label}: {outcome.message}")


def _runs(segment: Segment, renderer: Renderer) -> Iterator[TextRun]:
    special = {id for id, token in renderer.tokenizer.added_tokens_decoder.items() if token.special}
    whole, start, end = renderer.text(segment.tokens), 0, 0
    kinds = zip(segment.scored, (token in special for token in segment.tokens), strict=True)
    for (scored, is_special), tokens in groupby(kinds):
        end += len(list(tokens))
        # Tokens decoded by themselves can lose a space, so each run is cut out of the whole text.
        stop = len(renderer.text(segment.tokens[:end]))
        yield TextRun(whole[start:stop], scored, is_special)
        start = stop
