"""KL(earlier checkpoint ‖ this one) in nats per token, summed over the whole vocabulary."""

from forklab.evals import loss, refusal
from forklab.evals.items import EvalContext, Item, Measurement, Sources, items_from_rows
from forklab.study.evals import KlEval
from forklab.text.examples import Example, count_scored, prompt_example

# Two models' full distributions are held at once.
_TOKENS_AT_ONCE = 512


def prepare(spec: KlEval, sources: Sources) -> list[Item]:
    return (
        items_from_rows(spec, sources, refusal.read_prompt)
        if spec.view == "prompt"
        else loss.prepare(spec, sources)
    )


def measure(spec: KlEval, items: list[Item], ctx: EvalContext) -> Measurement:
    import torch

    def examples_of(item: Item) -> list[Example]:
        if spec.view == "prompt":
            return [prompt_example(ctx.renderer.prompt(item.content))]
        return loss.item_examples(item, ctx, spec.seq_len)

    @torch.no_grad()
    def score(part: list[Item]) -> list[float]:
        earlier, examples = (
            ctx.load(ctx.references[spec.against]),
            [examples_of(item) for item in part],
        )
        sizes, per_token = [count_scored(row) for row in examples], []
        for groups in ctx.scorer.micro_batches([[e] for row in examples for e in row], _TOKENS_AT_ONCE):
            before, after = (scorer.logits(groups).log_softmax(-1) for scorer in (earlier, ctx.scorer))
            per_token.append((before.exp() * (before - after)).sum(-1))
            ctx.progress(sum(map(len, per_token)), sum(sizes))
        return [float(tokens.mean()) for tokens in torch.cat(per_token).split(sizes)]

    return Measurement(
        {"kl": dict(zip((item.id for item in items), ctx.map_over_ranks(score, items), strict=True))}
    )
