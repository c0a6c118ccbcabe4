"""The one client for OpenAI-compatible servers."""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import anyio
import httpx
import openai
from anyio.from_thread import start_blocking_portal

from forklab.errors import InputError, NodeError
from forklab.redaction import hide_secrets, secrets_in
from forklab.study.assistant import Assistant
from forklab.text.answer import AnswerFault, ModelAnswer

LONGEST_RETRY_AFTER = 120  # The client gives up when a server asks for more seconds than this.
REASONING_TOKENS = 8000  # The room for a model that turns out to reason, unless the settings give some.
_PAUSE_AFTER_EMPTY = 0.5
# Quotas are per minute, and the client's own five pauses add up to about 13 seconds.
_QUOTA_PAUSE = 20
_NAMED_WAIT = re.compile(r'(?:retry in|try again in|"retryDelay": ?") ?(\d{1,9}(?:\.\d+)?) ?s', re.I)
_SECONDS_TO_FINISH = 2
_FAILURES_IN_A_ROW = 8
_HARMLESS_QUESTION = "Is water wet? Answer with one word: yes or no."
_UNSUPPORTED = re.compile(r"unsupported|(not|n't) (be )?(support|allow)|deprecated|only .* allowed", re.I)
_FILTERED = re.compile(r"content[_ ](filter|policy|management)|ResponsibleAI|invalid_prompt|flagged", re.I)
# Without `max_new_tokens`. A server refuses a limit that passes its context, which the client does not know.
_ANSWER_TOKENS = 1024
_TOO_LONG = re.compile(r"context[_ ](length|size|window)|too long|above_max_length", re.I)
_FINISH_REASONS = {
    **dict.fromkeys(("length", "max_tokens", "model_length"), AnswerFault.CUT),
    **dict.fromkeys(("content_filter", "refusal"), AnswerFault.FILTERED),
    **dict.fromkeys(("error", "abort", "insufficient_system_resource"), AnswerFault.EMPTY),
}


def ask_endpoint(
    assistant: Assistant, questions: Sequence[str], on_answer: Callable[[str, ModelAnswer], None]
) -> None:
    """Hands over each question's answer as it arrives. Raises if the server fails whatever it is asked."""
    session = _Session(assistant, on_answer)
    # Only an asynchronous request can be stopped midway. A notebook has a loop already, so use a thread.
    with start_blocking_portal() as portal:
        portal.call(session.ask_all, questions)


def check_endpoint(assistant: Assistant) -> None:
    """Checks the address and the key, without a request."""
    _base_url(assistant)
    _read_key(assistant)


class _DeadlineClient(openai.DefaultAsyncHttpxClient):
    """httpx applies its timeout to each read, which never ends a reply that drips. This bounds the sum."""

    async def send(self, request: Any, **options: Any) -> Any:
        with anyio.move_on_after(self.timeout.read):
            return _with_true_status(await super().send(request, **options))
        raise httpx.ReadTimeout(f"no whole reply within {self.timeout.read:g} s")


def _with_true_status(response: Any) -> Any:
    """Amends a response's status and headers, which are all that the client's retries go by."""
    if response.status_code == 200 and (status := _status_in_body(response.text)):
        response.status_code, response.extensions["failed_midway"] = status, True
    if response.status_code == 429 and not {"retry-after", "retry-after-ms"} & response.headers.keys():
        named = _NAMED_WAIT.search(response.text)
        response.headers["Retry-After"] = str(math.ceil(float(named[1])) + 1 if named else _QUOTA_PAUSE)
    return response


def _status_in_body(text: str) -> int | None:
    """OpenRouter sends 200 before the model starts, so a later failure has its status in the body."""
    try:
        body = json.loads(text)
        error = None if body.get("choices") else body["error"]
    except (ValueError, LookupError, AttributeError):
        return None
    if not error:
        return None
    if isinstance(error, dict) and re.fullmatch(r"[45]\d\d", str(error.get("code"))):
        return int(error["code"])
    return 400 if _FILTERED.search(text) or _TOO_LONG.search(text) else 502


@cache
def _unsupported(base: str, model: str) -> set[str]:
    """The parameters that a model has rejected so far, which this process does not send it again."""
    return set()


class _Session:
    def __init__(self, assistant: Assistant, on_answer: Callable[[str, ModelAnswer], None]) -> None:
        self._assistant, self._on_answer = assistant, on_answer
        url, self._key = _base_url(assistant), _read_key(assistant)
        # Messages leave out the query, which may be secret.
        self._base = str(url.copy_with(query=None, fragment=None))
        self._secrets = secrets_in([assistant.endpoint, str(url)]) | {self._key} - {""}
        self._client = openai.AsyncOpenAI(
            base_url=self._base,
            default_query=dict(url.params),
            api_key="unused",
            timeout=assistant.timeout,
            max_retries=assistant.retries,
            http_client=_DeadlineClient(follow_redirects=False, timeout=assistant.timeout),
        )
        # The client fills its headers from OPENAI_* variables, whose secrets are not meant for this server.
        self._headers: dict[str, Any] = {name.title(): openai.omit for name in self._client.default_headers}
        self._headers |= dict.fromkeys(("Accept", "Content-Type"), "application/json")
        self._headers["Authorization"] = f"Bearer {self._key}" if self._key else openai.omit
        self._unsupported = _unsupported(self._base, assistant.model)
        self._failures: list[AnswerFault] = []  # The faults since the last real reply.

    async def ask_all(self, questions: Sequence[str]) -> None:
        waiting, errors = iter(questions), list[Exception]()

        async def work() -> None:
            try:
                while not errors and (question := next(waiting, None)) is not None:
                    await self._settle(question)
            except Exception as error:
                errors.append(error)
                # Replies that are on their way are paid for, so they get a moment to arrive.
                scope = workers.cancel_scope
                scope.deadline = min(scope.deadline, anyio.current_time() + _SECONDS_TO_FINISH)

        async with self._client:
            async with anyio.create_task_group() as workers:
                for _ in range(min(self._assistant.concurrency, len(questions))):
                    workers.start_soon(work)
            if errors:
                raise errors[0]
            if AnswerFault.REJECTED in self._failures:
                await self._check_server()

    async def _settle(self, question: str) -> None:
        answer = await self._ask(question)
        self._on_answer(question, answer)
        if answer.fault is None or answer.fault is AnswerFault.CUT:
            self._failures.clear()
        else:
            self._failures.append(answer.fault)
        if len(self._failures) >= _FAILURES_IN_A_ROW:
            await self._check_server()

    async def _check_server(self) -> None:
        """Tells questions that the server will not answer from a server that answers none."""
        self._failures.clear()
        answer = await self._ask(_HARMLESS_QUESTION)
        if answer.fault is AnswerFault.EMPTY:
            raise NodeError(f"{self._base} gives only empty replies. Run again when it has recovered.")
        if answer.fault not in (None, AnswerFault.CUT):
            raise NodeError(
                f"{self._base} rejected the request, and a harmless one too ({answer.detail}). "
                "Check `endpoint`, `model` and the other settings."
            )

    async def _ask(self, question: str) -> ModelAnswer:
        answer = await self._request(question)
        for _ in range(self._assistant.retries):
            if answer.fault is not AnswerFault.EMPTY:
                break
            await anyio.sleep(_PAUSE_AFTER_EMPTY)
            answer = await self._request(question)
        return answer

    async def _request(self, question: str) -> ModelAnswer:
        sent, raw = self._parameters(), self._assistant.raw_prompt
        asked = {"prompt": question} if raw else {"messages": [{"role": "user", "content": question}]}
        try:
            response = await self._client.post(
                "/completions" if raw else "/chat/completions",
                cast_to=str,
                body={"model": self._assistant.model, **asked, **sent},
                options={"headers": self._headers},
            )
        except openai.APIError as error:
            if not (isinstance(error, openai.APIStatusError) and _may_concern_one_request(error)):
                explained = _explain(error, self._secrets, self._assistant.retries + 1)
                raise NodeError(f"{self._base} {explained}") from None
            return await self._after_rejection(question, sent, error)
        try:
            return _read_answer(response, raw)
        except (ValueError, LookupError, TypeError, AttributeError):
            expected = "completion" if raw else "chat completion"
            raise NodeError(
                f"{self._base} did not answer with a {expected}: {_quote(response, self._secrets)}. "
                "`endpoint` is the base address of an OpenAI-compatible server, and usually ends in /v1."
            ) from None

    async def _after_rejection(
        self, question: str, sent: dict[str, Any], rejection: openai.APIStatusError
    ) -> ModelAnswer:
        if parameter := _rejected_parameter(rejection, sent):
            self._adapt(parameter)
            return await self._request(question)
        text = rejection.response.text
        fault = AnswerFault.TOO_LONG if _TOO_LONG.search(text) else AnswerFault.REJECTED
        fault = AnswerFault.FILTERED if _FILTERED.search(text) else fault
        body = "" if rejection.status_code == 403 else f": {_quote(text, self._secrets)}"
        return ModelAnswer("", fault, f"HTTP {rejection.status_code}{body}")

    def _parameters(self) -> dict[str, Any]:
        settings = self._assistant
        room = settings.reasoning_tokens or (REASONING_TOKENS if self._unsupported else 0)
        renamed = "max_tokens" in self._unsupported or (settings.reasoning_tokens and not settings.raw_prompt)
        limit = (settings.max_new_tokens or _ANSWER_TOKENS) + room
        parameters = {
            "max_completion_tokens" if renamed else "max_tokens": limit,
            "temperature": None if "temperature" in self._unsupported else settings.temperature,
            "reasoning_effort": settings.reasoning_effort,
        }
        return {name: value for name, value in parameters.items() if value is not None}

    def _adapt(self, parameter: str) -> None:
        if parameter in self._unsupported:  # Another request was under way at the same time.
            return
        self._unsupported.add(parameter)
        room = self._assistant.reasoning_tokens or REASONING_TOKENS
        change = "none is sent, and its replies may vary"
        change = "max_completion_tokens is sent" if parameter == "max_tokens" else change
        setting = f"reasoning_tokens: {room}" if parameter == "max_tokens" else "temperature: null"
        logging.getLogger(__name__).warning(
            f"'{self._assistant.model}' rejects `{parameter}`, as reasoning models do, so {change}. "
            f"It gets {room:,} tokens for reasoning. The setting `{setting}` states this."
        )


def _may_concern_one_request(error: openai.APIStatusError) -> bool:
    moderated = error.status_code == 403 and bool(_FILTERED.search(error.response.text))
    midway = error.status_code >= 500 and error.response.extensions.get("failed_midway", False)
    return moderated or midway or error.status_code in (400, 413, 422)


def _rejected_parameter(error: openai.APIStatusError, sent: dict[str, Any]) -> str | None:
    """Gateways drop `param` and `code`, and pass on only the message."""
    message = str(error.body.get("message", "") if isinstance(error.body, dict) else error.body)
    unsupported = _UNSUPPORTED.search(f"{error.code} {message}")
    if error.param == "temperature" and "temperature" in sent:
        return "temperature"
    named = (name for name in ("max_tokens", "temperature") if name == error.param or name in message)
    return next((name for name in named if name in sent and unsupported), None)


def _read_answer(response: str, raw: bool) -> ModelAnswer:
    choice = json.loads(response)["choices"][0]
    reason = str(choice.get("finish_reason")).lower()
    # Gemini adds the cause, as in "content_filter: RECITATION".
    fault = AnswerFault.EMPTY if choice.get("error") else _FINISH_REASONS.get(reason.partition(":")[0])
    if fault and fault is not AnswerFault.CUT:
        return ModelAnswer("", fault, f"finish_reason {reason}")
    # Gemini sends no message when the model has written nothing, as when its reasoning used up the limit.
    message = {} if raw or ("finish_reason" in choice and not choice.get("message")) else choice["message"]
    if message.get("refusal"):
        return ModelAnswer("", AnswerFault.FILTERED, "the model declined")
    text = (choice["text"] if raw else message.get("content")) or ""
    if not isinstance(text, str):
        text = "".join(part.get("text", "") for part in text if part.get("type", "text") == "text")
    return ModelAnswer(text, fault or (None if text.strip() else AnswerFault.EMPTY))


def _explain(error: openai.APIError, secrets: frozenset[str], tries: int) -> str:
    fault = f"{type(error.__cause__).__name__}: {_quote(str(error.__cause__), secrets)}"
    if isinstance(error, openai.APIStatusError):
        status, wait = error.status_code, error.response.headers.get("Retry-After", "")
        fault = f"HTTP {status}: {_quote(error.response.text, secrets)}"
        if status in (401, 403):  # The body is left out, because servers quote parts of the key in it.
            return f"denied access (HTTP {status}). Check `key_env`, and the key in the variable it names."
        if status not in (408, 409, 429) and status < 500:
            return f"rejected the request ({fault}). Check `endpoint` and `model`."
        if wait.isdecimal() and int(wait) > LONGEST_RETRY_AFTER:
            return f"asks for a wait of {wait} s ({fault}). Run again after that."
        if wait.endswith("GMT"):
            return f"asks for a wait until {_quote(wait, secrets)} ({fault}). Run again after that."
    return (
        f"gave no reply in {tries} tries ({fault}). "
        "Check that the server is up, or raise `timeout` or `retries`, or lower `concurrency`."
    )


def _quote(text: str, secrets: frozenset[str]) -> str:
    return repr(" ".join(hide_secrets(text, secrets, "***").split())[:200])


def _base_url(assistant: Assistant) -> httpx.URL:
    try:
        url = httpx.URL(assistant.endpoint or "")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError("`endpoint` must be an address such as http://localhost:8000/v1.")
    if url.userinfo:
        raise InputError("`endpoint` is stored with the study, so it may not hold a password. Use `key_env`.")
    return url.copy_with(path=re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/")))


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
