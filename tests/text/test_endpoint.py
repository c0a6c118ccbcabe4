import threading
import time

import pytest
from support.endpoint import Fault, serve

from forklab.errors import InputError, NodeError
from forklab.study.assistant import Assistant
from forklab.text.endpoint import ask_endpoint

KEY = "test-key-123"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


def ask(server, texts=("hi",), **settings):
    chats = [[{"role": "user", "content": text}] for text in texts]
    return ask_endpoint(Assistant(model="m", endpoint=server.url, **settings), chats)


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
    with serve(shout, [Fault(429), Fault(503), Fault(), Fault(hang=True)]) as server:
        assert ask(server, timeout=0.5) == ["HI"]
    assert len(server.requests) >= 5


def test_pauses_grow_and_honour_retry_after(pauses):
    with serve(shout, [Fault(500), Fault(500), Fault(429, headers={"Retry-After": "7"})]) as server:
        assert ask(server) == ["HI"]
    assert 0 < pauses[0] < pauses[1] < 6 < pauses[2] <= 7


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
    with serve(shout, [Fault(404)]) as server, pytest.raises(NodeError, match="HTTP 404") as failure:
        server.url += "/chat/completions?token=s3cret"
        ask(server)
    assert server.requests[0]["path"] == "/v1/chat/completions?token=s3cret"
    assert "s3cret" not in str(failure.value)


@pytest.mark.parametrize(
    ("fault", "message", "requests"),
    [
        (Fault(500, f"echo {KEY}"), "no reply in 3 tries", 3),
        (Fault(401, f"bad key {KEY[:-1]}"), "key_env", 1),
        (Fault(404, f"no model for {KEY}"), "HTTP 404", 1),
        (Fault(200, f"<html>{KEY}"), "not answer with a chat completion", 1),
        (Fault(200, '{"choices": []}'), "not answer with a chat completion", 1),
        (Fault(429, headers={"Retry-After": "86400"}), "wait of 86400 s", 1),
        (Fault(503, headers={"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}), "wait until .* 2100", 1),
        (Fault(307, headers={"Location": "/moved"}), "HTTP 307", 1),
        (Fault(), r"no reply in 3 tries \(RemoteProtocolError", 3),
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


def test_a_reply_without_text_is_empty():
    with serve(lambda _: None) as server:
        assert ask(server) == [""]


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
