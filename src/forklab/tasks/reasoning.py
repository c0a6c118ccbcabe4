"""Tells a model's reasoning from its answer, for the checker, rewards and judges alike."""

import re

OPEN, CLOSE = "<think>", "</think>"

_NAMES = "think|thinking|reasoning|seed:think"
# After the tags come Mistral's markers, gpt-oss's channels and Gemma's. A tag in backticks is only named.
_OPENS = re.compile(
    rf"(?<!`)(?:<(?:{_NAMES})>|(?-i:\[THINK\])|<\|channel\|>analysis|<\|channel>thought)", re.IGNORECASE
)
_CLOSES = re.compile(
    rf"(?<!`)</(?:{_NAMES})>|</(?:{_NAMES})>(?!`)|(?-i:\[/THINK\])"
    r"|<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>|<channel\|>"
    r"|<\|end\|><\|start\|>assistant(?= to=|<\|channel\|>commentary)",  # gpt-oss goes on to call a tool.
    re.IGNORECASE,
)


def after_reasoning(reply: str) -> str:
    """What follows a model's reasoning, which is nothing if the reasoning never ends."""
    if "<" not in reply and "[" not in reply:
        return reply
    last = _CLOSES.split(reply)[-1]
    return "" if _OPENS.search(last) else last


def is_only_reasoning(reply: str) -> bool:
    """Whether the reply ends inside its reasoning or right after it, and so has no answer."""
    return bool(reply.strip()) and not after_reasoning(reply).strip()


def leaves_reasoning_open(text: str) -> bool:
    return _OPENS.search(_CLOSES.split(text)[-1]) is not None


def with_opening(reply: str, prompt: str) -> str:
    """Puts a tag before a reply that never closes the reasoning which the end of its prompt opened."""
    *before, last = _OPENS.split(prompt)
    # A tag earlier in the prompt is the user's, as in "Reason between <think> tags".
    is_opened = before and last.strip() in ("", "<|message|>")
    return OPEN + reply if is_opened and not _CLOSES.search(reply) else reply
