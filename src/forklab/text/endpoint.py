"""The one client for OpenAI-compatible chat servers."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from threading import Event

import httpx

from forklab.errors import InputError, NodeError
from forklab.study.assistant import Assistant

FIRST_PAUSE = 0.5
LONGEST_BACK_OFF = 30.0
LONGEST_RETRY_AFTER = 600.0


def ask_endpoint(assistant: Assistant, chats: Sequence[list[dict[str, str]]]) -> list[str]:
    """The server's greedy reply to each chat, in order. A reply with no text is ""."""
    url, key = _chat_url(assistant), _read_key(assistant)
    stop = Event()
    with (
        httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=assistant.timeout,
            limits=httpx.Limits(max_connections=assistant.concurrency),
        ) as client,
        ThreadPoolExecutor(assistant.concurrency) as pool,
    ):

        def ask(chat: list[dict[str, str]]) -> str:
            try:
                return _ask_with_retries(client, url, key, assistant, chat, stop)
            except BaseException:
                stop.set()
                raise

        try:
            return list(pool.map(ask, chats))
        finally:
            # After a failure or an interrupt, the other requests give up instead of waiting out their pauses.
            stop.set()


def _ask_with_retries(
    client: httpx.Client,
    url: httpx.URL,
    key: str,
    assistant: Assistant,
    chat: list[dict[str, str]],
    stop: Event,
) -> str:
    where = f"{url.scheme}://{url.netloc.decode()}{url.path}"  # a query may hold a secret
    body = {
        "model": assistant.model,
        "messages": chat,
        "temperature": 0,
        "max_tokens": assistant.max_new_tokens,
    }
    pause = 0.0
    for attempt in range(assistant.retries + 1):
        if stop.wait(pause):
            return ""  # never seen: the request that failed raises for the whole call
        pause = min(FIRST_PAUSE * 2 ** min(attempt, 16), LONGEST_BACK_OFF)
        try:
            response = client.post(url, json=body)
        except httpx.RequestError as error:
            fault = f"{type(error).__name__}: {_quote(str(error), key)}"
            continue
        if response.is_success:
            return _reply_text(response, where, key)
        fault = f"HTTP {response.status_code}: {_quote(response.text, key)}"
        if response.status_code in (401, 403):
            # The body is left out, because servers quote parts of the key in it.
            raise NodeError(
                f"{where} denied access (HTTP {response.status_code}). "
                "Check `key_env`, and the key in the variable that it names."
            )
        if response.status_code not in (408, 429) and response.status_code < 500:
            raise NodeError(f"{where} rejected the request ({fault}). Check `endpoint` and `model`.")
        pause = max(pause, retry_after(response.headers.get("Retry-After", "")))
        if pause > LONGEST_RETRY_AFTER:
            raise NodeError(f"{where} asks for a wait of {pause:.0f} s ({fault}). Run again after that.")
    raise NodeError(
        f"{where} gave no reply in {assistant.retries + 1} tries ({fault}). "
        "Check that the server is up, or raise `timeout` or `retries`, or lower `concurrency`."
    )


def retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or a date; 0 if it is unreadable."""
    try:
        return max(0.0, float(header))
    except ValueError:
        pass
    try:
        when = parsedate_to_datetime(header)
    except ValueError:
        return 0.0
    return max(0.0, (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds())


def _reply_text(response: httpx.Response, where: str, key: str) -> str:
    try:
        content = response.json()["choices"][0]["message"].get("content") or ""
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise NodeError(
            f"{where} did not answer with a chat completion: {_quote(response.text, key)}. "
            "`endpoint` is the base address of an OpenAI-compatible server, and usually ends in /v1."
        ) from None


def _quote(text: str, key: str) -> str:
    return repr(" ".join((text.replace(key, "***") if key else text).split())[:200])


def _chat_url(assistant: Assistant) -> httpx.URL:
    try:
        url = httpx.URL(assistant.endpoint or "")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError("`endpoint` must be an address such as http://localhost:8000/v1.")
    if url.userinfo:
        raise InputError("`endpoint` is stored with the study, so it may not hold a password. Use `key_env`.")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions") + "/chat/completions")


def _read_key(assistant: Assistant) -> str:
    if assistant.key_env is None:
        return ""
    key = os.environ.get(assistant.key_env, "").strip()
    # A key pasted in place of the variable's name must not be echoed.
    looks_like_name = assistant.key_env.isidentifier() and assistant.key_env.isupper()
    variable = f"The variable {assistant.key_env}" if looks_like_name else "The variable that `key_env` names"
    if not key:
        raise InputError(f"{variable} is not set. Export the server's key in it, or remove `key_env`.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds characters that no key has. Export the key again.")
    return key
