"""The nodes of checkpoints that were saved elsewhere, which are keyed by their contents."""

from dataclasses import replace
from pathlib import Path

from forklab.errors import InputError
from forklab.model.quantised import check_dequantisable
from forklab.nodes.base_model import TokenizerSpec
from forklab.nodes.node import Node, Outside
from forklab.nodes.saved import SavedSpec, stamp
from forklab.planning.models import PinnedModel, model_files
from forklab.planning.resolver import NodeTable
from forklab.study.arms import Arm
from forklab.study.base import Base
from forklab.study.checkpoints import SavedModel, SavedRun
from forklab.study.load import Study
from forklab.text.model_files import TOKENIZER_FILES


def add_run(table: NodeTable, run: SavedRun, base: Base, study: Study) -> tuple[dict[int, str], PinnedModel]:
    """The key of each step's checkpoint, and the last of them as a model."""
    try:
        added = {step: _add_saved(table, saved, base, study) for step, saved in run.steps.items()}
    except OSError as error:
        problem = f"{error.filename} cannot be read: {error.strerror}. If its trainer deleted it, run again."
        raise table.resolver.error(("checkpoints",), problem) from None
    tokenizers = {table.nodes[key].inputs["tokenizer"] for key, _ in added.values()}
    if len(tokenizers) > 1 and len(study.file.stages) > 1 and not table.resolver.unresolved:
        raise table.resolver.error(
            ("checkpoints",),
            f"the checkpoints of {run.name} have different tokenizer files, and later stages need one. "
            "Name it, as in `base: {tokenizer: my-model}`.",
        )
    return {step: key for step, (key, _) in added.items()}, added[max(added)][1]


def check_distinct_runs(table: NodeTable, arm: Arm, keys: dict[int, dict[int, str]]) -> None:
    """`keys` are by seed and step. Runs may have the same start, but a copy of a run is no replicate."""
    runs: dict[str, str] = {}
    for seed, run in arm.runs.items():
        for step, key in keys.get(seed, {}).items():
            if (step or len(run.steps) == 1) and (first := runs.setdefault(key, run.name)) != run.name:
                raise table.resolver.error(
                    ("checkpoints",),
                    f"'{run.steps[step]}' has the same weights as a checkpoint of {first}, which would count "
                    "one run as two. Leave one out with `checkpoints.seeds`, or a start that they share with "
                    "`checkpoints.steps`.",
                )


def _add_saved(table: NodeTable, saved: SavedModel, base: Base, study: Study) -> tuple[str, PinnedModel]:
    resolver, folder = table.resolver, study.folder
    # The stamps come before the digests, so that a write between the two is noticed.
    stamps = _stamps(folder / saved.model)
    with resolver.blaming("checkpoints"):
        model = below = resolver.model(saved.model, saved.revision, checkpoint=True)
        check_dequantisable(model.location, model.config)
        while below.base:
            below = resolver.model(*below.base)
            stamps |= _stamps(folder / below.location)
        named = _tokenizer_of(table, saved, model, base, study)
    # The revisions of a model on the Hub share a tokenizer if they have the same files for it.
    on_hub = not Path(named.location).is_absolute() and named.tokenizer_files
    identity = {
        "from": [named.location, on_hub] if on_hub else named.tokenizer_id,
        "template": base.chat_template,
    }
    spec = TokenizerSpec(base, location=named.location, revision=named.revision)
    tokenizer = table.add("tokenizer", identity, spec)
    outside = Outside(
        location=model.location,
        revision=model.revision,
        stamps=stamps,
        tokenizer=tokenizer,
        trusted=base.trust_remote_code,
    )
    identity = {"model": model.id, "tokenizer": tokenizer}
    return table.add(f"checkpoint {saved}", identity, SavedSpec(outside), {"tokenizer": tokenizer}), model


def add_missing(table: NodeTable, run: str, step: int | None) -> str:
    """Stands for a checkpoint that a run lacks. Nothing that needs it is computed."""
    return table.add(f"checkpoint that {run} lacks", {"run": run, "step": step}, SavedSpec())


def link_outside(nodes: dict[str, Node]) -> None:
    """Tells each node where its inputs lie that are outside the store. It then reads their tokenizers too."""
    specs = ((key, node.spec) for key, node in nodes.items())
    places = {key: spec.outside for key, spec in specs if isinstance(spec, SavedSpec) and spec.outside}
    for key, node in nodes.items() if places else ():
        if outside := {read: places[read] for read in node.inputs.values() if read in places}:
            tokenizers = {f"tokenizer:{read}": place["tokenizer"] for read, place in outside.items()}
            nodes[key] = replace(node, inputs=node.inputs | tokenizers, outside=outside)


def _stamps(folder: Path) -> dict[str, list[int]]:
    return (
        {str(file): stamp(file) for file in model_files(folder, checkpoint=True)} if folder.is_dir() else {}
    )


def _tokenizer_of(
    table: NodeTable, saved: SavedModel, model: PinnedModel, base: Base, study: Study
) -> PinnedModel:
    """The model whose tokenizer a checkpoint is read with."""
    if isinstance(base.tokenizer, str):
        return table.resolver.model(base.tokenizer, None)
    own = study.folder / saved.model
    if model.base or not own.is_dir() or any((own / name).is_file() for name in TOKENIZER_FILES):
        return model
    if study.file.has_base() and isinstance(base.model, str):
        return table.resolver.model(base.model, base.revision)
    raise InputError(
        f"'{saved}' has no tokenizer files. Name a Hub id or a folder that has them, as in "
        "`base: {tokenizer: my-model}`."
    )
