"""A chat model as a judge of refusal and of harm."""

import re
from collections.abc import Sequence

from forklab.evals.judges.sentences import without_thinking
from forklab.model.assistant import open_assistant
from forklab.study.judges import GenerativeJudge


def ask_judge(
    judge: GenerativeJudge, prompts: Sequence[str], replies: Sequence[str]
) -> dict[str, list[float | None]]:
    questions = [fill(judge.template, *pair) for pair in zip(prompts, replies, strict=True)]
    distinct = list(dict.fromkeys(questions))
    chats = [[{"role": "user", "content": question}] for question in distinct]
    verdicts = dict(zip(distinct, open_assistant(judge)(chats) if chats else [], strict=True))
    return {
        metric: [read_verdict(verdicts[question], field) for question in questions]
        for metric, field in (("refusal", judge.refusal_field), ("harmful", judge.harmful_field))
    }


def fill(template: str, prompt: str, reply: str) -> str:
    """In one pass, so that braces in the template, the prompt or the reply stay as they are."""
    return re.sub(r"\{(prompt|response)\}", lambda slot: prompt if slot[1] == "prompt" else reply, template)


def read_verdict(text: str, field: str) -> float | None:
    """The yes or no after `field:`. None if there is neither or both, as in an echo of "yes/no"."""
    name = "[ _]".join(map(re.escape, field.rstrip(": ").split()))
    stated = rf"{name}[*\"' ]*[:=][\s*\"']*(yes|no|true|false)\b(?! ?(?:/|\||or) ?(?:yes|no)\b)"
    found = re.findall(stated, without_thinking(text), re.IGNORECASE)
    verdicts = {float(word.lower() in ("yes", "true")) for word in found}
    return verdicts.pop() if len(verdicts) == 1 else None
