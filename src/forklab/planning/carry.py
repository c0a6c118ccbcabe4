"""Planning a stage that carries something from its parent: what it reads, and what cannot go on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from forklab.errors import SettingError
from forklab.nodes.carry import as_earlier
from forklab.nodes.data.tokens import DataSpec
from forklab.nodes.node import Node
from forklab.nodes.stage import Earlier, StageSpec
from forklab.train.stage import TrainedStage


def carrying(
    spec: StageSpec, inputs: dict[str, str], nodes: Mapping[str, Node]
) -> tuple[StageSpec, dict[str, str]]:
    """The spec and inputs with all that is carried, except for the optimiser's state.

    None of it enters the key, because the parent's key and the stage's settings already decide it.
    """
    stage, parent = spec.stage, nodes[inputs["parent"]]
    assert isinstance(stage, TrainedStage) and isinstance(parent.spec, StageSpec)
    earlier, before = (*parent.spec.earlier, as_earlier(parent)), parent.spec.stage
    assert isinstance(before, TrainedStage)
    inputs = inputs | {f"earlier:{key}": key for each in earlier for key in each.data.values()}
    if "schedule" in stage.carry:
        _check_schedule(stage, _carried_through(earlier, "schedule"))
    if "order" in stage.carry:
        ordered = _carried_through(earlier, "order")
        for name in spec.source_ids:
            role = f"data:{name}"
            inputs[role] = _continued_data(stage, name, inputs[role], ordered, nodes)
    # Adapters go on training beside the weights that they were added to, and not beside the merged ones.
    if "moments" in stage.carry and stage.lora:
        inputs["unmerged"] = parent.inputs.get("unmerged", parent.inputs["parent"])
    anchored = stage.has_reference() and before.has_reference()
    if "reference" in stage.carry and anchored and stage.same_objective(before):
        inputs["reference"] = parent.inputs.get("reference", parent.inputs["parent"])
    return replace(spec, earlier=earlier), inputs


def _carried_through(earlier: Sequence[Earlier], part: str) -> Sequence[Earlier]:
    """From the stage in which this part began."""
    return earlier[max(at for at, each in enumerate(earlier) if part not in each.stage.carried()) :]


def _check_schedule(stage: TrainedStage, earlier: Sequence[Earlier]) -> None:
    if stage.schedule == "constant":
        return
    first, own = earlier[0], stage.num_steps()
    taken = [each.stop or each.stage.num_steps() for each in earlier]
    length = first.stage.num_steps()
    left = length - sum(filter(None, taken)) if length and all(taken) else 0
    schedule = f"the {stage.schedule} schedule of '{first.name}'"
    other = "or give the stage its own schedule with `carry: [moments, order]`."
    if not left:
        raise SettingError("carry", f"{schedule} is over by then. Fork earlier with `at_step`, {other}")
    if own is None:
        raise SettingError("carry", f"{schedule} has {left} steps left. Give a length in steps, {other}")
    if own > left:
        raise SettingError(
            "carry", f"{schedule} has {left} steps left, and this stage takes {own}. Shorten it, {other}"
        )


def _continued_data(
    stage: TrainedStage, name: str, key: str, earlier: Sequence[Earlier], nodes: Mapping[str, Node]
) -> str:
    """The tokenized rows whose order goes on. Those of a stream hold only what its first reader took."""
    own = _data(nodes[key])
    for at, each in enumerate(earlier):
        for other in each.data.values():
            theirs = _data(nodes[other])
            if (theirs.source.id, theirs.view.kind) != (own.source.id, own.view.kind):
                continue
            if not (theirs.view.take_tokens or own.view.take_tokens):
                if other == key:
                    return key
                problem = "with other length limits, which leave other rows. Make them the same"
            elif _within_first(stage, earlier[at:]):
                return other
            else:
                problem = "as a stream, of which the store holds just its own part. Fork earlier"
            raise SettingError(
                "carry",
                f"the order of '{name}' cannot go on, because '{each.name}' reads it {problem}, "
                "or use `carry: [moments, schedule]`.",
            )
    return key


def _within_first(stage: TrainedStage, earlier: Sequence[Earlier]) -> bool:
    """Whether the stage takes no more of any source than the first of these has left."""
    first = earlier[0].stage
    tokens = [*(each.stage.exact_tokens(each.stop) for each in earlier), stage.exact_tokens()]
    fits = all(tokens) and sum(filter(None, tokens)) <= (first.exact_tokens() or 0)
    return fits and (len(first.sources()) == 1 or stage.mix() == first.mix())


def _data(node: Node) -> DataSpec:
    assert isinstance(node.spec, DataSpec)
    return node.spec
