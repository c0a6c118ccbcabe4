"""The user's own trainer as a stage, with the checkpoints and the log that it saves."""

import json
import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any, ClassVar, Literal

from forklab.errors import InputError, NodeError
from forklab.nodes.node import Workspace, result_of
from forklab.nodes.stage import SavedStep, SnapshotSpec, StageResult, StageSpec, UntrainedStage
from forklab.nodes.supervisor import run_supervised
from forklab.nodes.untrained import update_norm
from forklab.redaction import output_redactor
from forklab.study.checkpoint_search import why_incomplete
from forklab.study.code import Command
from forklab.study.trainer_state import read_trainer_state
from forklab.text.model_files import ModelFiles
from forklab.text.tokenizer import load_renderer
from forklab.wording import some

_LINES_SHOWN = 8  # An error shows so many lines of a failed command's output.


class CommandStage(Command, UntrainedStage):
    """Your own trainer."""

    own_snapshots: ClassVar[bool] = True

    kind: Literal["command"]

    def check_tools(self, folder: Path, config: dict[str, Any]) -> None:
        program = self.words()[0]
        if program != "{python}" and not (shutil.which(program) or shutil.which(folder / program)):
            raise InputError(
                f"there is no program '{program}'. Install it, or write {{python}} for forklab's Python."
            )

    def compute(self, spec: StageSpec, space: Workspace) -> StageResult:
        from forklab.model.weights import weights_digest

        if spec.stop_at:
            return self._snapshot(spec, spec.stop_at, space)
        started = time.monotonic()
        output = self._run(spec, space)
        seconds, folders = time.monotonic() - started, _checkpoint_folders(output)
        last = folders[max(folders)] if folders else output
        state = read_trainer_state(output) or read_trainer_state(last)
        # `Trainer.train` alone saves nothing but checkpoints.
        ends_in_checkpoint = state and state.finished and not any(output.glob("*.safetensors"))
        _convert(last if ends_in_checkpoint else output, space.out, spec, space)
        result: StageResult = {"seconds": seconds, "update_norm": update_norm(space)}
        if folders:
            result["saved"] = _publish(folders, weights_digest(space.out), spec, space)
        if state:
            (space.out / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in state.log))
        if state and state.finished:
            result["steps"] = state.step
        if state and state.finished and state.tokens:
            result["tokens"] = state.tokens
        return result

    def _snapshot(self, spec: StageSpec, step: int, space: Workspace) -> StageResult:
        """For a snapshot that the store lacks, as after `keep: final`."""
        from forklab.model.weights import weights_digest

        key = space.node.identity["stage"]
        if (stage := space.store.find(key)) is None:
            raise NodeError(f"It needs '{spec.name}', which did not finish.")
        saved = {each["step"]: each for each in (result_of(stage, StageResult) or {}).get("saved", ())}
        if step not in saved:
            others = f"It saved steps {some(saved, 12)}." if saved else "Have it save checkpoints there."
            raise NodeError(f"The command of '{spec.name}' left no checkpoint-{step} in {{output}}. {others}")
        if saved[step]["is_end"] and not stage.pruned:
            _convert(space.store.path(key), space.out, spec, space)
            return _result(saved[step])
        folders = _checkpoint_folders(self._run(spec, space))
        if step in folders:
            _convert(folders.pop(step), space.out, spec, space)
        if weights_digest(space.out) != saved[step]["weights_digest"]:
            shutil.rmtree(space.work / "output")
            raise NodeError(
                f"The command of '{spec.name}' ran again for its deleted checkpoint-{step}, and came to "
                "other weights than the first time. Name a new --store, where all come from one pass."
            )
        _publish(
            {at: folder for at, folder in folders.items() if at in spec.snapshots}, "", spec, space, saved
        )
        return _result(saved[step])

    def _run(self, spec: StageSpec, space: Workspace) -> Path:
        # Inside `work`, so that a trainer which resumes by itself finds its checkpoints again.
        output, parent, log = space.work / "output", space.input("parent"), space.work / "command.log"
        output.mkdir(exist_ok=True)
        slots = {
            "input": str(parent),
            "output": str(output),
            "seed": str(spec.seed),
            "python": sys.executable,
        }
        words = self.words()
        arguments = [re.sub(r"\{(\w+)\}", lambda slot: slots.get(slot[1], slot[0]), word) for word in words]
        environment = os.environ | {
            f"FORKLAB_{name.upper()}": slots[name] for name in ("input", "output", "seed")
        }
        environment["OMP_NUM_THREADS"] = str(space.threads)
        status = run_supervised(
            arguments, space.folder, environment, log, space.note_outputs, output_redactor(words)
        )
        if status:
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LINES_SHOWN:])
            raise NodeError(
                f"The command ended with status {status}. Its output is in {log}, and ends:\n{tail}"
            )
        manifest = space.store.manifest(space.node.inputs["parent"])
        if manifest and (damage := space.store.damage(manifest, thorough=False)):
            raise NodeError(f"The command changed its input ({damage}). It may write only to {{output}}.")
        return output


def _checkpoint_folders(output: Path) -> dict[int, Path]:
    """The whole ones, by step."""
    names = (re.fullmatch(r"checkpoint-([1-9][0-9]*)", path.name) for path in output.iterdir())
    folders = {int(name[1]): output / name[0] for name in names if name}
    return {step: folder for step, folder in sorted(folders.items()) if not why_incomplete(folder)}


def _convert(source: Path, target: Path, spec: StageSpec, space: Workspace) -> None:
    from forklab.model.load import keep_processor, load_model, save_model

    parent, trusted = space.input("parent"), spec.trust_remote_code
    try:
        model = load_model(source, trust_remote_code=trusted)
    except InputError as error:
        raise NodeError(f"The command must save a model or an adapter to {{output}}. {error}") from None
    keep_processor(model, [ModelFiles(str(parent), None)])
    # With the parent's tokenizer, since later stages' data was tokenised with it.
    save_model(model, load_renderer(parent, trust_remote_code=trusted), target)


def _publish(
    folders: dict[int, Path],
    final: str,
    spec: StageSpec,
    space: Workspace,
    known: dict[int, SavedStep] | None = None,
) -> list[SavedStep]:
    """Stores each as a snapshot, except those that hold the `final` weights or are not the `known` ones."""
    from forklab.model.weights import weights_digest

    stage_key, scratch = space.node.identity.get("stage", space.node.key), space.work / "snapshot"
    steps = []
    for step, folder in folders.items():
        shutil.rmtree(scratch, ignore_errors=True)
        _convert(folder, scratch, spec, space)
        digest, state = weights_digest(scratch), read_trainer_state(folder)
        is_end = digest == final and step == max(folders)
        saved = SavedStep(
            step=step, tokens=state.tokens if state else None, weights_digest=digest, is_end=is_end
        )
        if not is_end and (known is None or known.get(step) == saved):
            identity = {
                "kind": SnapshotSpec.kind,
                "version": SnapshotSpec.version,
                "stage": stage_key,
                "step": step,
            }
            key, label = space.store.key_for(identity), f"{space.node.label.partition('@')[0]}@{step}"
            # Whoever holds the lock is computing this very snapshot.
            with space.store.try_lock(key) as free:
                stored = space.store.find(key)
                if free and (not stored or stored.pruned):
                    space.store.publish(scratch, key, label, identity, dict(_result(saved)))
        steps.append(saved)
    return steps


def _result(saved: SavedStep) -> StageResult:
    return (
        {"steps": saved["step"], "tokens": saved["tokens"]} if saved["tokens"] else {"steps": saved["step"]}
    )
