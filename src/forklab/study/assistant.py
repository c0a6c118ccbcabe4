"""A chat model that forklab consults: a refusal judge, or a labeller of documents."""

from typing import Self

from pydantic import model_validator

from forklab.study.keying import Unkeyed, Url
from forklab.study.spec import Count, ModelSpec, NonNegative, Positive, Whole


class Assistant(ModelSpec):
    model: str
    """A Hub id or folder or, with `endpoint`, the name that the server knows."""
    endpoint: Url[str | None] = None
    """The base address of an OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    key_env: Unkeyed[str | None] = None
    """The environment variable that holds the server's key. The key itself is never stored."""
    max_new_tokens: Count | None = None
    """Unless given, a local model runs to its stop token, and an endpoint is allowed 1,024 tokens."""
    reasoning_tokens: Whole = 0
    """Further tokens for a model that reasons first. An endpoint gets the sum as `max_completion_tokens`."""
    reasoning_effort: str | None = None
    """For an endpoint: how long the model reasons, in its provider's words, such as `low`."""
    temperature: NonNegative | None = 0.0
    """For an endpoint. `null` sends none, as reasoning models require."""
    raw_prompt: bool = False
    """Send the question as it stands, with no chat template. An endpoint gets it at `/completions`."""
    timeout: Unkeyed[Positive] = 60.0
    """Seconds that one request may take, from connecting to the reply's last byte."""
    retries: Unkeyed[Whole] = 5
    concurrency: Unkeyed[Count] = 4
    """Requests at once."""

    @model_validator(mode="after")
    def _local_is_greedy(self) -> Self:
        if not self.endpoint and (self.temperature or self.reasoning_effort):
            raise ValueError(
                "'temperature' and 'reasoning_effort' need an 'endpoint'; a local model is greedy"
            )
        return self

    def loads_model(self) -> bool:
        return not self.endpoint
