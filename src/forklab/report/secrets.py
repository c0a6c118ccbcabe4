"""Taking secrets out of a study's records before they are shown or written."""

import shlex
from dataclasses import replace

from forklab.redaction import redact, redact_value, redact_words
from forklab.stats.records import ArmInfo, Design


def without_secrets(design: Design) -> Design:
    provenance = dict(design.provenance)
    if "command" in provenance:
        provenance["command"] = _command_line(provenance["command"])
    return replace(
        design,
        arms=tuple(map(_arm, design.arms)),
        failures=tuple(replace(failure, message=redact(failure.message)) for failure in design.failures),
        provenance=provenance,
    )


def _arm(arm: ArmInfo) -> ArmInfo:
    return replace(
        arm,
        stages=tuple(replace(stage, settings=redact_value(stage.settings)) for stage in arm.stages),
        differences=tuple(
            replace(each, control=redact(each.control), value=redact(each.value)) for each in arm.differences
        ),
    )


def _command_line(line: str) -> str:
    try:
        words = shlex.split(line)
    except ValueError:  # It was not joined with a shell's quoting.
        return redact(line)
    redacted = redact_words(words)
    return line if redacted == words else shlex.join(redacted)
