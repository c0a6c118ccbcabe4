"""How long a model's replies are."""

from typing import ClassVar, Literal

from forklab.plugin import EvalContext, GenerationEval, Item, Measurement


class ReplyLengthEval(GenerationEval):
    """The number of words in the reply to each prompt."""

    metric: ClassVar[str] = "words"

    kind: Literal["reply_length"]

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        replies = self.sample(items, ctx)
        return Measurement({"words": {reply.item: len(reply.text.split()) for reply in replies}}, replies)
