"""What a consulted model said to one question, or why it said nothing that can be used."""

from dataclasses import dataclass
from enum import Enum


class AnswerFault(Enum):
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
    fault: AnswerFault | None = None
    detail: str = ""  # What the server said about the fault.
