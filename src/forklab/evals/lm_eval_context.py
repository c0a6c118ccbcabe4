"""Keeping lm-eval's requests within the model's context. lm-eval itself cuts a long prompt from the left."""

from collections.abc import Callable
from copy import copy
from typing import Any

from forklab.model.size import REPLY_CAP

# lm-eval's names for a reply's limit, in its order of priority.
_LIMIT_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
# Only requests with equal limits share a batch, so the room that a prompt leaves is rounded down to this.
_ROOM_STEP = 32


class WithinContext:
    """Stands in for lm-eval's model during one task. A request that does not fit gets a dummy result."""

    def __init__(self, harness: Any) -> None:
        self._harness = harness
        self.too_long: set[int] = set()  # The documents whose scores mean nothing.
        self.limits: dict[int, int] = {}  # The limit of each document's reply.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._harness, name)

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        for request in requests:
            if len(self._harness.tok_encode("".join(request.args))) - 1 > self._harness.max_length:
                self.too_long.add(request.doc_id)
        return self._answer(self._harness.loglikelihood, requests, (-1.0, False))

    def generate_until(self, requests: list[Any]) -> list[Any]:
        """A reply gets the task's limit, or the room that its prompt leaves if that is less."""
        fitted = list(map(copy, requests))
        for request in fitted:
            prompt, settings = request.args
            room = self._harness.max_length - len(self._harness.tok_encode(prompt))
            if room < 1:
                self.too_long.add(request.doc_id)
                continue
            limit = next((settings[name] for name in _LIMIT_NAMES if settings.get(name)), REPLY_CAP)
            if limit > room:
                limit = room - room % _ROOM_STEP if room > 4 * _ROOM_STEP else room
            others = {name: value for name, value in settings.items() if name not in _LIMIT_NAMES}
            request.arguments = prompt, others | {"max_gen_toks": limit}
            self.limits[request.doc_id] = limit
        return self._answer(self._harness.generate_until, fitted, "")

    def _answer(self, ask: Callable[[list[Any]], list[Any]], requests: list[Any], dummy: Any) -> list[Any]:
        fitting = [request for request in requests if request.doc_id not in self.too_long]
        answers = iter(ask(fitting) if fitting else ())
        return [dummy if request.doc_id in self.too_long else next(answers) for request in requests]
