"""Asking a chat model, whether it runs here or behind an endpoint."""

from collections.abc import Callable, Sequence
from functools import partial

from forklab.study.assistant import Assistant
from forklab.text.render import Message

Ask = Callable[[Sequence[list[Message]]], list[str]]


def open_assistant(assistant: Assistant) -> Ask:
    """A function from chats to the assistant's greedy replies."""
    if assistant.endpoint:
        from forklab.text.endpoint import ask_endpoint

        return partial(ask_endpoint, assistant)

    from forklab.model.device import choose_compute
    from forklab.model.load import load_model
    from forklab.model.sample import Sampling, sample
    from forklab.model.scorer import Scorer
    from forklab.text.tokenizer import load_renderer

    scorer = Scorer(load_model(assistant.model, assistant.revision), choose_compute())
    renderer = load_renderer(assistant.model, assistant.revision)
    sampling = Sampling(assistant.max_new_tokens, renderer.stop_ids)

    def ask(chats: Sequence[list[Message]]) -> list[str]:
        replies = sample(scorer, [renderer.prompt(chat) for chat in chats], sampling)
        return [renderer.decode(reply.tokens) for reply in replies]

    return ask
