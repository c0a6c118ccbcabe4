"""The precision that a study ran in, in words, and the alarms for bf16 where it is unsound or mixed in."""

from collections.abc import Iterator

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.lineage import arm_named, distinct_trainings
from forklab.stats.records import Design, PrecisionCheck
from forklab.wording import number, some


def describe_precision(design: Design) -> str:
    evals = [info.name for info in design.evals if "bf16" in info.precisions]
    measured = f"Evals in bf16: {some(evals)}." if evals and design.precision == "auto" else ""
    return f"{_describe_training(design)} {measured}".strip()


def _describe_training(design: Design) -> str:
    used = sorted(
        {training.placement.get("precision", "") for _, training in distinct_trainings(design)} - {""}
    )
    if not used:
        return ""
    unsound = [check for check in design.precision_checks if not check.sound]
    if design.precision == "auto" and unsound and used == ["fp32"]:
        return f"Training ran in fp32, because bf16 is unsound for {some(map(_figures, unsound))}."
    if used == ["bf16"] and (checks := design.precision_checks) and not unsound:
        return f"Training ran in bf16, which agrees with fp32 for {some(map(_figures, checks))}."
    return f"Training ran in {some(used)}."


def unsound_precision(evidence: Evidence) -> Iterator[Alarm]:
    design = evidence.design
    for check in (check for check in design.precision_checks if not check.sound):
        stages = [
            run.stage
            for run, training in distinct_trainings(design)
            if training.placement.get("precision") == "bf16"
            and arm_named(design, run.arm).base_of(run.seed) == check.model
        ]
        if stages or design.precision == "bf16":
            yield Alarm(
                "unsound_precision",
                f"bf16 is unsound for {_figures(check)}, and {some(stages) or 'the evals'} ran in it.",
                "The results are largely rounding noise. Set `precision: fp32`, which computes them again.",
            )


def mixed_precision(evidence: Evidence) -> Iterator[Alarm]:
    """A base's evals have one key under `auto` and `fp32`, so a study in fp32 can find them in bf16."""
    asked = {"fp32"} if evidence.design.precision == "fp32" else set()
    if mixed := [info.name for info in evidence.design.evals if len({*info.precisions, *asked}) > 1]:
        yield Alarm(
            "mixed_precision",
            f"Some checkpoints were measured in bf16 where the rest of the study is in fp32: {some(mixed)}.",
            "A difference between them may be rounding. Run the study in a new store on one kind of machine.",
        )


def _figures(check: PrecisionCheck) -> str:
    error, cosine = number(check.logprob_error), number(check.gradient_cosine)
    return f"{check.model} (log-probabilities {error} nats off, gradient cosine {cosine})"
