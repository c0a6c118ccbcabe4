"""The one client for OpenAI-compatible chat servers."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import httpx
import openai

from forklab.errors import InputError, NodeError
from forklab.study.assistant import Assistant

LONGEST_RETRY_AFTER = 120  # The client gives up when a server asks for more seconds than this.


def ask_endpoint(assistant: Assistant, chats: Sequence[list[dict[str, str]]]) -> list[str]:
    """The server's greedy reply to each chat, in order. A reply with no text is ""."""
    url, key = _base_url(assistant), _read_key(assistant)
    base = str(url.copy_with(query=None, fragment=None))  # Messages leave out the query, which may be secret.
    client = openai.OpenAI(
        base_url=base,
        default_query=dict(url.params),
        api_key="unused",
        timeout=assistant.timeout,
        max_retries=assistant.retries,
        http_client=openai.DefaultHttpxClient(follow_redirects=False),
    )
    # The client fills its headers from OPENAI_* variables, whose secrets are not meant for this server.
    headers: dict[str, Any] = {name.title(): openai.omit for name in client.default_headers}
    headers |= dict.fromkeys(("Accept", "Content-Type"), "application/json")
    headers["Authorization"] = f"Bearer {key}" if key else openai.omit
    failed = Event()

    def ask(chat: Any) -> str:
        if failed.is_set():
            return ""  # Nobody sees this, because the request that failed raises for the whole call.
        try:
            response = client.chat.completions.with_raw_response.create(
                model=assistant.model,
                messages=chat,
                temperature=0,
                max_tokens=assistant.max_new_tokens,
                extra_headers=headers,
            )
            return _reply_text(response)
        except openai.APIError as error:
            failed.set()
            raise NodeError(f"{base} {_explain(error, key, assistant.retries + 1)}") from None

    # The client is closed first, so that after a failure or an interrupt no request is tried again.
    with ThreadPoolExecutor(assistant.concurrency) as pool, client:
        return list(pool.map(ask, chats))


def _reply_text(response: Any) -> str:
    try:
        content = response.parse().choices[0].message.content or ""
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise openai.APIResponseValidationError(response.http_response, None) from None


def _explain(error: openai.APIError, key: str, tries: int) -> str:
    if isinstance(error, openai.APIResponseValidationError):
        return (
            f"did not answer with a chat completion: {_quote(error.response.text, key)}. "
            "`endpoint` is the base address of an OpenAI-compatible server, and usually ends in /v1."
        )
    fault = f"{type(error.__cause__).__name__}: {_quote(str(error.__cause__), key)}"
    if isinstance(error, openai.APIStatusError):
        status, wait = error.status_code, error.response.headers.get("Retry-After", "")
        fault = f"HTTP {status}: {_quote(error.response.text, key)}"
        if status in (401, 403):  # The body is left out, because servers quote parts of the key in it.
            return f"denied access (HTTP {status}). Check `key_env`, and the key in the variable it names."
        if status not in (408, 409, 429) and status < 500:
            return f"rejected the request ({fault}). Check `endpoint` and `model`."
        if wait.isdecimal() and int(wait) > LONGEST_RETRY_AFTER:
            return f"asks for a wait of {wait} s ({fault}). Run again after that."
        if wait.endswith("GMT"):
            return f"asks for a wait until {_quote(wait, key)} ({fault}). Run again after that."
    return (
        f"gave no reply in {tries} tries ({fault}). "
        "Check that the server is up, or raise `timeout` or `retries`, or lower `concurrency`."
    )


def _quote(text: str, key: str) -> str:
    return repr(" ".join((text.replace(key, "***") if key else text).split())[:200])


def _base_url(assistant: Assistant) -> httpx.URL:
    try:
        url = httpx.URL(assistant.endpoint or "")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError("`endpoint` must be an address such as http://localhost:8000/v1.")
    if url.userinfo:
        raise InputError("`endpoint` is stored with the study, so it may not hold a password. Use `key_env`.")
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/chat/completions"))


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
