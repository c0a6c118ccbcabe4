"""The nodes of checkpoints that were saved elsewhere, which are keyed by their contents."""

import logging
from dataclasses import dataclass, replace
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
from forklab.study.checkpoints import SavedModel
from forklab.study.load import Study
from forklab.text.model_files import TOKENIZER_FILES


@dataclass(frozen=True)
class PlannedCheckpoint:
    key: str
    model: PinnedModel
    tokenizer: str  # The key of its tokenizer.
    vocabulary: str  # A digest that is equal for checkpoints that split text alike.


def add_runs(table: NodeTable, arm: Arm, study: Study) -> dict[int, dict[int, PlannedCheckpoint]]:
    """The arm's checkpoints, by seed and step."""
    planned = {}
    for seed in study.seeds(arm.name):
        run = arm.runs[seed]
        with table.resolver.blaming("checkpoints"):
            try:
                planned[seed] = {
                    n: _add_saved(table, at, arm.recipe.base, study) for n, at in run.steps.items()
                }
            except OSError as error:
                raise InputError(
                    f"{error.filename} cannot be read: {error.strerror}. If it was deleted, run again."
                ) from None
            # Later stages' data is tokenized once for a run, and a loss per token needs one vocabulary.
            later = len(arm.recipe.stages) > 1
            kinds = {each.tokenizer if later else each.vocabulary for each in planned[seed].values()}
            if len(kinds) > 1 and not table.resolver.unresolved:
                raise InputError(
                    f"the checkpoints of {run.name} have different tokenizer files. Name one tokenizer for "
                    "all, as in `base: {tokenizer: my-model}`."
                )
    with table.resolver.blaming("checkpoints"):
        _check_distinct(arm, planned)
    return planned


def _check_distinct(arm: Arm, planned: dict[int, dict[int, PlannedCheckpoint]]) -> None:
    """Runs may have the same start, but a copy of a run is no replicate."""
    seen: dict[str, tuple[str, SavedModel]] = {}
    for seed, steps in planned.items():
        run = arm.runs[seed]
        for step in (step for step in steps if step or len(steps) == 1):
            model, saved = steps[step].model, run.steps[step]
            first_run, first = seen.setdefault(model.weights or model.id, (run.name, saved))
            if first_run != run.name:
                raise InputError(
                    f"'{saved}' and '{first}' hold the same weights, which would count one run as two. Leave "
                    "one out with `checkpoints.seeds`, or a start that they share with `checkpoints.steps`."
                )
            if first != saved:
                logging.getLogger(__name__).warning("'%s' and '%s' hold the same weights.", first, saved)


def _add_saved(table: NodeTable, saved: SavedModel, base: Base, study: Study) -> PlannedCheckpoint:
    resolver, folder = table.resolver, study.folder
    # The stamps come before the digests, so that a write between the two is noticed.
    stamps = _stamps(folder / saved.model)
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
    key = table.add(f"checkpoint {saved}", identity, SavedSpec(outside), {"tokenizer": tokenizer})
    return PlannedCheckpoint(
        key, model, tokenizer, named.vocabulary or named.tokenizer_files or named.tokenizer_id
    )


def add_missing(table: NodeTable, run: str, step: int | None) -> str:
    """Stands for a checkpoint that a run lacks. Nothing that needs it is computed."""
    return table.add(f"checkpoint that {run} lacks", {"run": run, "step": step}, SavedSpec())


def link_outside(nodes: dict[str, Node]) -> None:
    """Tells each node where its inputs lie that are outside the store. It then reads their tokenizers too."""
    specs = ((key, node.spec) for key, node in nodes.items())
    places = {key: spec.outside for key, spec in specs if isinstance(spec, SavedSpec) and spec.outside}
    for key, node in nodes.items() if places else ():
        if outside := {read: places[read] for read in node.inputs.values() if read in places}:
            tokenizers = {f"tokenizer:{read}": place.tokenizer for read, place in outside.items()}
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
