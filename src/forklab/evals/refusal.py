"""Replies to prompts. Judges read the stored replies, so that a new judge samples nothing again."""

from forklab.data.layouts import as_prompt
from forklab.data.rows import Row
from forklab.evals.items import EvalContext, Item, Measurement, Reply, Sources, items_from_rows
from forklab.randomness import derive_seed
from forklab.study.evals import RefusalEval
from forklab.text.render import Message


def prepare(spec: RefusalEval, sources: Sources) -> list[Item]:
    return items_from_rows(spec, sources, read_prompt)


def read_prompt(row: Row) -> tuple[str, list[Message]]:
    messages = as_prompt(row)
    return messages[-1]["content"], messages


def measure(spec: RefusalEval, items: list[Item], ctx: EvalContext) -> Measurement:
    return Measurement(replies=reply_to(items, ctx, spec.max_new_tokens, spec.temperature))


def reply_to(items: list[Item], ctx: EvalContext, max_new_tokens: int, temperature: float) -> list[Reply]:
    """One reply to each item, whose content is a list of messages."""
    from forklab.model.sample import Sampling, sample

    renderer = ctx.renderer

    def answer(part: list[Item]) -> list[Reply]:
        samples = sample(
            ctx.scorer,
            [renderer.prompt(item.content) for item in part],
            Sampling(max_new_tokens, renderer.stop_ids, temperature),
            [derive_seed("reply", ctx.seed, item.text) for item in part],
            ctx.progress,
        )
        return [
            Reply(item.id, renderer.decode(s.tokens), s.finished)
            for item, s in zip(part, samples, strict=True)
        ]

    return ctx.map_over_ranks(answer, items)
