"""A chat model that forklab consults: a refusal judge, or a labeller of documents."""

from forklab.study.keying import Unkeyed, Url
from forklab.study.spec import Count, ModelSpec, Positive, Whole


class Assistant(ModelSpec):
    model: str
    """A Hub id or folder or, with `endpoint`, the name that the server knows."""
    endpoint: Url[str | None] = None
    """The base address of an OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    key_env: Unkeyed[str | None] = None
    """The environment variable that holds the server's key. The key itself is never stored."""
    max_new_tokens: Count = 32
    timeout: Unkeyed[Positive] = 60.0
    """Seconds to wait for the server's answer."""
    retries: Unkeyed[Whole] = 5
    concurrency: Unkeyed[Count] = 4
    """Requests at once."""

    def loads_model(self) -> bool:
        return not self.endpoint
