"""A stage that runs the user's own trainer."""

import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Any, ClassVar, Literal

from forklab.errors import InputError, NodeError
from forklab.nodes.node import Workspace
from forklab.nodes.stage import StageResult, StageSpec
from forklab.nodes.supervisor import run_supervised
from forklab.redaction import redact_output, redact_words
from forklab.study.code import Command
from forklab.study.stages import BaseStage
from forklab.text.tokenizer import load_renderer

_LINES_SHOWN = 8


class CommandStage(Command, BaseStage):
    """Your own trainer."""

    uses_ranks: ClassVar[bool] = False

    kind: Literal["command"]

    def caution(self) -> str:
        return f"This study runs a command: {' '.join(redact_words(self.run))}"

    def check_tools(self, folder: Path, config: dict[str, Any]) -> None:
        program = self.run[0]
        if program != "{python}" and not (shutil.which(program) or shutil.which(folder / program)):
            raise InputError(
                f"there is no program '{program}'. Install it, or write {{python}} for forklab's Python."
            )

    def compute(self, spec: StageSpec, space: Workspace) -> StageResult:
        from forklab.model.load import load_model, save_model
        from forklab.model.weights import relative_norm, squared_changes

        # Inside `work`, so that a trainer which resumes by itself finds its checkpoints again.
        output, parent, log = space.work / "output", space.input("parent"), space.work / "command.log"
        output.mkdir(exist_ok=True)
        slots = {
            "input": str(parent),
            "output": str(output),
            "seed": str(spec.seed),
            "python": sys.executable,
        }
        arguments = [
            re.sub(r"\{(\w+)\}", lambda slot: slots.get(slot[1], slot[0]), word) for word in self.run
        ]
        environment = os.environ | {
            f"FORKLAB_{name.upper()}": slots[name] for name in ("input", "output", "seed")
        }
        started = time.monotonic()
        environment["OMP_NUM_THREADS"] = str(space.threads)
        status = run_supervised(arguments, space.folder, environment, log, space.note_outputs)
        seconds = time.monotonic() - started
        if status:
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LINES_SHOWN:])
            raise NodeError(
                f"The command ended with status {status}. Its output is in {log}, and ends:\n"
                + redact_output(tail, self.run)
            )
        manifest = space.store.manifest(space.node.inputs["parent"])
        if manifest and (damage := space.store.damage(manifest, thorough=False)):
            raise NodeError(f"The command changed its input ({damage}). It may write only to {{output}}.")
        trusted = spec.trust_remote_code
        try:
            model = load_model(output, trust_remote_code=trusted)
        except InputError as error:
            raise NodeError(f"The command must save a whole model to {{output}}. {error}") from None
        # With the parent's tokenizer, since later stages' data was tokenised with it.
        save_model(model, load_renderer(parent, trust_remote_code=trusted), space.out)
        return {"seconds": seconds, "update_norm": relative_norm(squared_changes(parent, space.out).values())}
