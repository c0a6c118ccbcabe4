"""KL(earlier checkpoint ‖ this one) in nats per token, summed over the whole vocabulary."""

from functools import partial
from typing import ClassVar, Literal

from forklab.evals import loss
from forklab.evals.generation import read_prompt
from forklab.evals.items import EvalContext, Item, Measurement, Sources, items_from_rows
from forklab.study.evals import DataEval, Diagnostic
from forklab.study.keying import MeasurementOnly
from forklab.study.spec import Count
from forklab.text.examples import Example, count_scored, prompt_example

# Two models' full distributions are held at once.
_TOKENS_AT_ONCE = 512


class KlEval(Diagnostic, DataEval):
    metric: ClassVar[str] = "kl"
    is_distance: ClassVar[bool] = True

    kind: Literal["kl"]
    view: Literal["text", "chat", "prompt"] = "text"
    """Over whole documents, over the assistant's replies, or at the first token of a reply to each prompt."""
    seq_len: MeasurementOnly[Count | None] = None
    """A document is read in pieces of this length: 512, or the model's context if that is less."""

    def renders_chats(self) -> bool:
        return self.view != "text"

    def prepare(self, sources: Sources) -> list[Item]:
        read = read_prompt if self.view == "prompt" else partial(loss.read_text, self.view)
        return items_from_rows(self, sources, read)

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        import torch

        def examples_of(item: Item) -> list[Example]:
            if self.view == "prompt":
                prompt = item.renderer(ctx.renderer).prompt(item.content)
                return loss.if_all_fit([prompt_example(prompt)], ctx)
            return loss.item_examples(item, ctx, self.seq_len)

        @torch.no_grad()
        def score(part: list[Item]) -> list[float | None]:
            earlier = ctx.load(ctx.references[self.against])
            examples = [examples_of(item) for item in part]
            sizes, per_token = [count_scored(row) for row in examples], []
            for groups in ctx.scorer.micro_batches([[e] for row in examples for e in row], _TOKENS_AT_ONCE):
                before, after = (scorer.logits(groups).log_softmax(-1) for scorer in (earlier, ctx.scorer))
                per_token.append((before.exp() * (before - after)).sum(-1))
                ctx.progress(sum(map(len, per_token)), sum(sizes))
            by_item = torch.cat(per_token or [torch.empty(0)]).split(sizes)
            return [float(tokens.mean()) if len(tokens) else None for tokens in by_item]

        values = ctx.map_resumably(score, items, float)
        return Measurement({"kl": {item.id: value for item, value in zip(items, values, strict=True)}})
