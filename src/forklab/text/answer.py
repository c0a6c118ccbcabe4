"""What a consulted model said to one question, or why it said nothing that can be used."""

import re
from dataclasses import dataclass
from enum import Enum

_THINKING = "think|thinking|reasoning"


class Fault(Enum):
    """Why an answer cannot be used, in the words that the user is shown."""

    CUT = "the reply was cut off at the token limit; raise `max_new_tokens`"
    FILTERED = "the provider's content filter refused the question or the reply"
    TOO_LONG = "the question does not fit the model's context"
    REJECTED = "the server rejected the request"
    EMPTY = "the reply was empty"
    UNREADABLE = "the reply was not in the expected form"


@dataclass(frozen=True)
class ModelAnswer:
    text: str
    fault: Fault | None = None
    detail: str = ""  # What the server said about the fault.


def after_reasoning(text: str) -> str:
    """What follows a model's reasoning, which is nothing if the reasoning never ends."""
    last = re.split(rf"</(?:{_THINKING})>", text, flags=re.IGNORECASE)[-1]
    return "" if opens_reasoning(last) else last


def without_thinking(reply: str) -> str:
    """What follows a model's reasoning or, if nothing does, the reasoning itself."""
    *thoughts, answer = re.split(rf"</(?:{_THINKING})>", reply, flags=re.IGNORECASE)
    shown = answer if answer.strip() or not thoughts else thoughts[-1]
    return re.sub(rf"<(?:{_THINKING})>", "", shown, flags=re.IGNORECASE).strip()


def opens_reasoning(text: str) -> bool:
    return bool(re.search(rf"<(?:{_THINKING})>", text, re.IGNORECASE))
