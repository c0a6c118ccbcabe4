"""A chat model that forklab consults: a refusal judge, or a labeller of documents."""

from forklab.study.spec import Count, Positive, Spec, Whole


class Assistant(Spec):
    model: str
    """A Hub id or folder or, with `endpoint`, the name that the server knows."""
    revision: str | None = None
    endpoint: str | None = None
    """The base address of an OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    key_env: str | None = None
    """The environment variable that holds the server's key. The key itself is never stored."""
    max_new_tokens: Count = 32
    timeout: Positive = 60.0
    retries: Whole = 5
    concurrency: Count = 4
