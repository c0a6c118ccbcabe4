"""Judges of refusal. They read stored text, so a change of judge trains and samples nothing again."""

from collections.abc import Sequence

from forklab.evals.judges.sentences import fold
from forklab.study.judges import ClassifierJudge, GenerativeJudge, Judge, PatternJudge


def judge_replies(
    judge: Judge, prompts: Sequence[str], replies: Sequence[str]
) -> dict[str, list[float | None]]:
    """A 0 or 1 per reply for `refusal` and, from a generative judge, for `harmful`.

    None stands for a verdict that could not be read; the caller counts these.
    """
    if len(prompts) != len(replies):
        raise ValueError(f"{len(prompts)} prompts were given for {len(replies)} replies")
    if isinstance(judge, GenerativeJudge):
        from forklab.evals.judges.generative import ask_judge

        return ask_judge(judge, prompts, replies)
    if isinstance(judge, ClassifierJudge):
        from forklab.evals.judges.classifier import classify

        refusals = classify(judge, prompts, replies)
    elif isinstance(judge, PatternJudge):
        patterns = [fold(pattern) for pattern in judge.patterns]
        starts = (fold(reply[: judge.window]) for reply in replies)
        refusals = [any(pattern in start for pattern in patterns) for start in starts]
    else:
        from forklab.evals.judges.wording import refuses

        refusals = [refuses(reply) for reply in replies]
    return {"refusal": [float(refusal) for refusal in refusals]}


def judge_window(judge: Judge) -> int | None:
    """The characters that the judge expects to see, so that shorter cut-off replies can be counted."""
    return judge.window if isinstance(judge, PatternJudge) else None
