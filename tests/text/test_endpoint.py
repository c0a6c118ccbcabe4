import asyncio
import json
import threading

import anyio
import pytest
from support.endpoint import AnswerFault, finished, rejected, serve

from forklab.errors import InputError, NodeError
from forklab.study.assistant import Assistant
from forklab.text import answer, endpoint

KEY = "test-key-123"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr(anyio, "sleep", sleep)
    endpoint._unsupported.cache_clear()  # A later server may get the same port.
    return asked


def ask(server, texts=("hi",), **settings):
    """Each reply's text, or its fault."""
    answers = {}
    endpoint.ask_endpoint(Assistant(model="m", endpoint=server.url, **settings), texts, answers.__setitem__)
    return [answers[text].fault or answers[text].text for text in texts]


def shout(messages):
    return messages[0]["content"].upper()


def test_order_is_kept_when_the_first_reply_comes_last():
    last_asked = threading.Event()

    def reply(messages):
        if messages[0]["content"] == "d":
            last_asked.set()
        return shout(messages) if messages[0]["content"] != "a" or last_asked.wait(20) else "alone"

    with serve(reply) as server:
        assert ask(server, "abcd", concurrency=2, max_new_tokens=7) == list("ABCD")
    request = server.requests[0]
    assert (request["path"], request["authorization"]) == ("/v1/chat/completions", None)
    assert (request["body"]["max_tokens"], request["body"]["temperature"]) == (7, 0)


def test_passing_faults_are_retried():
    with serve(shout, [AnswerFault(429), AnswerFault(503), AnswerFault(), AnswerFault(hang=True)]) as server:
        assert ask(server, timeout=0.5) == ["HI"]
    assert len(server.requests) >= 5


def test_pauses_grow_and_honour_retry_after(pauses):
    with serve(
        shout, [AnswerFault(500), AnswerFault(500), AnswerFault(429, headers={"Retry-After": "7"})]
    ) as server:
        assert ask(server) == ["HI"]
    assert 0 < pauses[0] < pauses[1] < 6 < pauses[2] <= 7


@pytest.mark.parametrize("status", [429, 200])
def test_a_quota_that_names_no_wait_gets_over_a_minute(pauses, status):
    with serve(
        lambda chat: shout(chat) if sum(pauses) > 60 else rejected("Slow down.", 429, status=status)
    ) as server:
        assert ask(server) == ["HI"]


@pytest.mark.parametrize(
    "error", [{"message": "Please retry in 33.4s."}, {"details": [{"retryDelay": "34s"}]}]
)
def test_a_wait_that_only_the_body_names_is_kept(pauses, error):
    with serve(shout, [AnswerFault(429, json.dumps([{"error": error}]))]) as server:
        assert ask(server) == ["HI"]
    assert 34 <= sum(pauses) <= 36


def test_an_error_inside_a_200_is_retried_and_then_fails_only_its_question():
    broken = rejected("The provider is down.", 503, status=200)
    with serve(lambda chat: broken if chat[0]["content"] == "b" else shout(chat), [broken] * 2) as server:
        assert ask(server, "abc", concurrency=1) == ["A", answer.AnswerFault.REJECTED, "C"]
    with serve(lambda _: broken) as server, pytest.raises(NodeError, match="The provider is down"):
        ask(server, retries=1)
    with (
        serve(lambda _: rejected("No credit.", 402, status=200)) as server,
        pytest.raises(NodeError, match="HTTP 402"),
    ):
        ask(server)


@pytest.mark.parametrize("key_env", [None, "JUDGE_KEY"])
def test_nothing_from_the_openai_variables_is_sent(monkeypatch, key_env):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "s3cret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "AUTHORIZATION: s3cret\napi-key: s3cret\naccept: s3cret")
    with serve(shout) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/s3cret")
        assert ask(server, key_env=key_env) == ["HI"]
    (request,) = server.requests
    assert "s3cret" not in str(request)
    assert request["authorization"] == (key_env and f"Bearer {KEY}")


def test_a_query_is_sent_but_never_shown():
    with serve(shout, [AnswerFault(404)]) as server, pytest.raises(NodeError, match="HTTP 404") as failure:
        server.url += "/chat/completions?token=s3cret"
        ask(server)
    assert server.requests[0]["path"] == "/v1/chat/completions?token=s3cret"
    assert "s3cret" not in str(failure.value)


@pytest.mark.parametrize(
    ("fault", "message", "requests"),
    [
        (AnswerFault(500, f"echo {KEY}"), "no reply in 3 tries", 3),
        (AnswerFault(401, f"bad key {KEY[:-1]}"), "key_env", 1),
        (AnswerFault(404, f"no model for {KEY}"), "HTTP 404", 1),
        (AnswerFault(200, f"<html>{KEY}"), "not answer with a chat completion", 1),
        (AnswerFault(200, '{"choices": []}'), "not answer with a chat completion", 1),
        (AnswerFault(429, headers={"Retry-After": "86400"}), "wait of 86400 s", 1),
        (AnswerFault(503, headers={"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}), "wait until .* 2100", 1),
        (AnswerFault(307, headers={"Location": "/moved"}), "HTTP 307", 1),
        (AnswerFault(), r"no reply in 3 tries \(RemoteProtocolError", 3),
    ],
)
def test_a_failure_stops_the_rest_and_never_shows_the_key(monkeypatch, fault, message, requests):
    monkeypatch.setenv("JUDGE_KEY", KEY + "\n")
    with serve(lambda _: fault) as server, pytest.raises(NodeError, match=message) as failure:
        ask(server, "abcdef", key_env="JUDGE_KEY", retries=2, concurrency=1)
    assert KEY[:-1] not in str(failure.value)
    assert [request["authorization"] for request in server.requests] == [f"Bearer {KEY}"] * requests


def test_a_reply_in_parts_is_joined():
    with serve(lambda _: [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]) as server:
        assert ask(server) == ["ab"]


@pytest.mark.parametrize("empty", [finished(None, "stop"), finished(" \n", None), finished("Re", "error")])
def test_an_empty_reply_is_asked_for_again(empty):
    with serve(shout, [empty] * 5) as server:
        assert ask(server, retries=2) == [answer.AnswerFault.EMPTY]
        assert ask(server, retries=2) == ["HI"]
    assert len(server.requests) == 6


@pytest.mark.parametrize(
    "start", [b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n", b"HTTP/1.1 200 OK\r\nX-Padding: a"]
)
def test_the_timeout_ends_a_reply_that_drips(start):
    with serve(shout, [AnswerFault(drip=start)] * 2) as server:
        with pytest.raises(NodeError, match=r"no whole reply within 0\.3 s"):
            ask(server, timeout=0.3, retries=0)
        assert ask(server, timeout=0.5) == ["HI"]


def reasoning_model(coded):
    def check(body):
        if "max_tokens" in body:
            text = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
            return rejected(text, *("unsupported_parameter", "max_tokens") * coded)
        if body.get("temperature", 1) != 1:
            text = "'temperature' does not support 0 with this model."
            return rejected(text, *("unsupported_value", "temperature") * coded)
        return finished("", "length") if body["max_completion_tokens"] < 2000 else None

    return check


@pytest.mark.parametrize("coded", [True, False])
def test_a_reasoning_model_is_adapted_to_once(coded, caplog):
    with serve(shout, check=reasoning_model(coded)) as server:
        assert ask(server, "abcdefgh") == list("ABCDEFGH")
        before = len(server.requests)
        assert ask(server) == ["HI"]
    assert before <= 8 + 2 * 4
    assert len(server.requests) == before + 1
    assert ["`max_tokens`" in caplog.messages[0], "`temperature`" in caplog.messages[1]] == [True, True]
    assert len(caplog.messages) == 2


def test_settings_describe_a_reasoning_model():
    with serve(shout, check=reasoning_model(True)) as server:
        assert ask(server, temperature=None, reasoning_tokens="3k", reasoning_effort="low") == ["HI"]
    (request,) = server.requests
    assert (request["body"]["max_completion_tokens"], request["body"]["reasoning_effort"]) == (4024, "low")


@pytest.mark.parametrize(
    ("response", "fault"),
    [
        (rejected("The response was filtered.", "content_filter", "prompt"), "FILTERED"),
        (rejected("Your input was flagged.", status=403), "FILTERED"),
        (rejected("'max_tokens' is too large for the context length.", param="max_tokens"), "TOO_LONG"),
        (rejected("No."), "REJECTED"),
        (AnswerFault(413), "REJECTED"),
        (AnswerFault(200, '{"choices": [{"finish_reason": "content_filter"}]}'), "FILTERED"),
        (finished(None, "stop", refusal="I decline."), "FILTERED"),
        (finished("Perhaps", "length"), "CUT"),
        (AnswerFault(200, '{"choices": [{"finish_reason": "content_filter: SAFETY"}]}'), "FILTERED"),
        (finished("Half of a", "content_filter: OTHER"), "FILTERED"),
        (AnswerFault(200, '{"choices": [{"finish_reason": "length"}]}'), "CUT"),
        (rejected("Your input was flagged.", 403, status=200), "FILTERED"),
        (rejected("Over the context length.", "too_long", status=200), "TOO_LONG"),
    ],
)
def test_questions_that_fail_alone_leave_the_others_answered(response, fault):
    questions = [*(f"bad {n}" for n in range(20)), "a", "b", "bad last"]
    with serve(lambda chat: response if "bad" in chat[0]["content"] else shout(chat)) as server:
        assert ask(server, questions) == [
            *[answer.AnswerFault[fault]] * 20,
            "A",
            "B",
            answer.AnswerFault[fault],
        ]


@pytest.mark.parametrize("count", [1, 500])
@pytest.mark.parametrize("response", [rejected("Unknown model."), rejected("Unknown model.", status=422)])
def test_a_server_that_rejects_everything_fails_early(response, count):
    with serve(lambda _: response) as server, pytest.raises(NodeError, match=r"HTTP 4.*Unknown model"):
        ask(server, [str(n) for n in range(count)])
    assert len(server.requests) < 25


def test_a_server_that_is_always_empty_fails_early():
    with serve(lambda _: None) as server, pytest.raises(NodeError, match="only empty replies"):
        ask(server, [str(n) for n in range(500)], retries=1)
    assert len(server.requests) < 50


def test_a_raw_prompt_goes_to_completions_as_it_stands():
    with serve(str.upper) as server:
        assert ask(server, ["[INST] a\n"], raw_prompt=True) == ["[INST] A\n"]
    assert server.requests[0]["body"] == {
        "model": "m",
        "prompt": "[INST] a\n",
        "max_tokens": 1024,
        "temperature": 0,
    }


def test_it_works_inside_a_running_event_loop():
    async def notebook_cell():
        return ask(server)

    with serve(shout) as server:
        assert asyncio.run(notebook_cell()) == ["HI"]


def test_bad_settings_fail_before_any_request(monkeypatch):
    monkeypatch.delenv("JUDGE_KEY", raising=False)
    with serve(shout) as server:
        with pytest.raises(InputError, match="JUDGE_KEY is not set"):
            ask(server, key_env="JUDGE_KEY")
        with pytest.raises(InputError) as pasted:
            ask(server, key_env=KEY)
        address = server.url.removeprefix("http://")
        for url, message in ((address, "address such as"), (f"http://me:pw@{address}", "password")):
            server.url = url
            with pytest.raises(InputError, match=message):
                ask(server)
    assert KEY not in str(pasted.value)
    assert not server.requests
