"""Copying a checkpoint out of the store, with a card that says how it was trained."""

import shutil
import tempfile
from pathlib import Path

from forklab.errors import InputError, suggest
from forklab.nodes.saved import SavedSpec
from forklab.report.archive import read_records
from forklab.report.card import training_path_card
from forklab.store.disk import writing_output
from forklab.store.store import Store


def export(
    results: str | Path,
    out: str | Path,
    *,
    arm: str,
    seed: int | None = None,
    stage: str | None = None,
    store: str | Path | None = None,
) -> Path:
    """By default the first seed's last stage. `store` is needed only if the store has moved."""
    design, out = read_records(results).design, Path(out)
    runs = [run for run in design.runs if run.arm == arm]
    if not runs:
        raise InputError(
            f"{results} has no checkpoint of an arm '{arm}'. {suggest(arm, (a.name for a in design.arms))}"
        )
    seed = runs[0].seed if seed is None and design.arm_seeds else seed
    seed = design.seeds[0] if seed is None else seed
    stage = stage or next(info for info in design.arms if info.name == arm).stages[-1].name
    card = training_path_card(design, arm, seed, stage)
    run = next((run for run in runs if (run.seed, run.stage) == (seed, stage)), None)
    if run is None:
        raise InputError(f"'{arm}' has no finished stage '{stage}' for seed {seed}. Run the study again.")
    if run.key.startswith(f"{SavedSpec.kind}-"):
        raise InputError(f"forklab holds no copy of this checkpoint. It lies at {run.path}.")
    source = Store(store or Path(run.path).parents[1])
    manifest = source.manifest(run.key)
    if manifest is None:
        raise InputError(
            f"{source.root} does not hold these weights. Name the store with --store if it has moved, "
            "or run the study again."
        )
    if manifest.pruned:
        raise InputError(
            f"The weights of '{stage}' were deleted from {source.root}. To train them again, run the study "
            f"with `keep: true` on that stage, as in --set stages.{stage}.keep=true"
        )
    if damage := source.damage(manifest):
        raise InputError(
            f"These weights are damaged ({damage}). Run `forklab store verify --store {source.root}`, "
            "and then the study again."
        )
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Name another with --out.")
    with writing_output(out):
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.absolute().parent) as scratch:
            copy = Path(scratch, "model")
            # The files' modes are not copied, since those of a read-only store would make the copy so.
            for name in manifest.files:
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source.path(run.key) / name, copy / name)
            (copy / "README.md").write_text(card, encoding="utf-8")
            copy.replace(out)
    return out
