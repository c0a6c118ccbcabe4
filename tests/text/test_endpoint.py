import threading
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from support.endpoint import Fault, serve

from forklab.errors import InputError, NodeError
from forklab.study.assistant import Assistant
from forklab.text import endpoint
from forklab.text.endpoint import ask_endpoint, retry_after

KEY = "test-key-123"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_PAUSE", 0.001)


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


def test_pauses_double_and_honour_retry_after(monkeypatch):
    pauses = []

    class Recorder:
        wait, set = staticmethod(pauses.append), staticmethod(lambda: None)

    monkeypatch.setattr(endpoint, "Event", Recorder)
    with serve(shout, [Fault(500), Fault(500), Fault(429, headers={"Retry-After": "7"})]) as server:
        assert ask(server) == ["HI"]
    assert pauses == [0, 0.001, 0.002, 7]


def test_retry_after_reads_dates_and_survives_nonsense():
    assert 3000 < retry_after(format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)) <= 3600
    assert [retry_after(header) for header in ("", "soon", "-3", "nan")] == [0] * 4


@pytest.mark.parametrize(
    ("fault", "message", "requests"),
    [
        (Fault(500, f"echo {KEY}"), "no reply in 3 tries", 3),
        (Fault(401, f"bad key {KEY[:-1]}"), "key_env", 1),
        (Fault(404, f"no model for {KEY}"), "HTTP 404", 1),
        (Fault(200, f"<html>{KEY}"), "not answer with a chat completion", 1),
        (Fault(200, '{"choices": []}'), "not answer with a chat completion", 1),
        (Fault(429, headers={"Retry-After": "86400"}), "wait of 86400 s", 1),
    ],
)
def test_a_failure_stops_the_rest_and_never_shows_the_key(monkeypatch, fault, message, requests):
    monkeypatch.setenv("JUDGE_KEY", KEY + "\n")
    with serve(lambda _: fault) as server, pytest.raises(NodeError, match=message) as failure:
        ask(server, "abcdef", key_env="JUDGE_KEY", retries=2, concurrency=1)
    assert KEY[:-1] not in str(failure.value)
    assert [request["authorization"] for request in server.requests] == [f"Bearer {KEY}"] * requests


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
