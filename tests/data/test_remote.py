"""Downloads and Hub data, against a server that the test starts and a folder laid out like a Hub data set."""

import gzip
import hashlib
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import stamina

from forklab.data.layouts.roles import as_pair
from forklab.data.layouts.views import view_rows
from forklab.data.readers.download import web_copy
from forklab.data.readers.hub import resolve_dataset
from forklab.data.sources.hub import HubSource
from forklab.errors import InputError, NodeError

BODY = b'{"text": "hello"}\n'
DIGEST = hashlib.sha256(BODY).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        reply = self.server.replies.pop(0)
        if reply is None:
            return
        status, headers, body = reply
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        stamina.set_testing(True, attempts=2, cap=True),
    ):
        server.requests, server.replies, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("FORKLAB_MIRROR", raising=False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once_by_many_callers(server, tmp_path):
    server.replies = [(503, {}, b""), (302, {"Location": "/moved"}, b""), (200, {}, BODY)]
    url, digests = f"{server.url}/a.jsonl", ("0" * 64, DIGEST.upper())
    assert web_copy(url, digests, tmp_path, fetch=False) is None
    with ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(lambda _: web_copy(url, digests, tmp_path), range(3)))
    assert (path.name, path.read_bytes()) == ("a.jsonl", BODY)
    assert web_copy(url, digests, tmp_path, fetch=False) == path
    assert server.requests == ["/a.jsonl", "/a.jsonl", "/moved"]
    path.write_bytes(b"altered")
    server.replies = [(200, {}, BODY)]
    assert web_copy(url, digests, tmp_path).read_bytes() == BODY


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, {"Content-Length": 99}, BODY), "connection failed"),
        ((404, {}, b""), "answered 404"),
        ((200, {}, b"other"), f"not {DIGEST}"),
        ((200, {}, b"\n<!DOCTYPE html>"), "a web page"),
    ],
)
def test_a_failed_download_leaves_no_data_and_shows_no_secret(server, tmp_path, reply, message):
    server.replies = [reply] * 2
    url = server.url.replace("//", "//me:s3cret@") + "/a.jsonl?token=s3cret"
    with pytest.raises(InputError, match=message) as caught:
        web_copy(url, (DIGEST,), tmp_path)
    assert "s3cret" not in str(caught.value)
    assert [file for file in tmp_path.rglob("*") if file.suffix != ".lock"] == []
    server.replies = [(200, {}, BODY)]
    assert "s3cret" not in str(web_copy(url, (DIGEST,), tmp_path))


def test_a_gzip_file_keeps_its_bytes_and_its_name_stays_in_the_cache(server, tmp_path):
    packed = gzip.compress(BODY)
    server.replies = [(200, {"Content-Encoding": "gzip"}, packed)]
    path = web_copy(f"{server.url}/..%2F..%2Fa.jsonl.gz", (), tmp_path)
    assert (path.resolve().parent.parent, path.read_bytes()) == (tmp_path.resolve(), packed)


def test_a_mirror_is_used_and_checked(server, tmp_path, monkeypatch):
    (tmp_path / "a b.jsonl").write_bytes(BODY)
    monkeypatch.setenv("FORKLAB_MIRROR", str(tmp_path))
    url = f"{server.url}/data/a%20b.jsonl?download=1"
    assert web_copy(url, (DIGEST,), tmp_path / "cache") == tmp_path / "a b.jsonl"
    with pytest.raises(InputError, match=f"FORKLAB_MIRROR.*has SHA-256 {DIGEST}"):
        web_copy(url, ("0" * 64,), tmp_path / "cache")
    assert server.requests == []


@pytest.mark.parametrize(
    "url", ["data/a.csv", "file:///a.csv", "http://127.0.0.1/\ud800", "http://me:s3cret/x@127.0.0.1/a.csv"]
)
def test_what_is_no_web_address_is_refused_unquoted(tmp_path, url):
    with pytest.raises(InputError, match="not an http") as caught:
        web_copy(url, (), tmp_path, fetch=False)
    assert "s3cret" not in str(caught.value)


def info(**fields):
    return 200, {}, json.dumps({"id": "lab/set", "sha": "a" * 40, **fields}).encode()


def test_a_hub_revision_becomes_a_commit(server, monkeypatch):
    server.replies = [info(), None, (503, {}, b"")]
    assert [resolve_dataset("lab/set", "v1") for _ in range(3)] == ["a" * 40, None, None]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert resolve_dataset("lab/set", "v1") is None
    assert server.requests == ["/api/datasets/lab/set/revision/v1"] * 3


def test_a_rate_limit_is_waited_out_and_otherwise_named(server):
    server.replies = [(429, {}, b""), info(), (429, {}, b""), (429, {}, b"")]
    assert resolve_dataset("lab/set", "v1") == "a" * 40
    with pytest.raises(InputError, match="limits this account's requests"):
        resolve_dataset("lab/set", "v1")


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([(404, {"X-Error-Code": "RepoNotFound"}, b"")], "does not exist"),
        ([(404, {"X-Error-Code": "RevisionNotFound"}, b"")], "no revision 'v1'"),
        ([info(gated="auto"), (403, {"X-Error-Code": "GatedRepo"}, b"")], "is gated"),
    ],
)
def test_a_hub_set_that_cannot_be_read_is_bad_input(server, replies, message):
    server.replies = list(replies)
    with pytest.raises(InputError, match=f"'lab/set' .*{message}"):
        resolve_dataset("lab/set", "v1")


def test_a_folder_laid_out_like_a_hub_set_streams(tmp_path, monkeypatch):
    import pyarrow.parquet

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "feedback"
    (folder / "data").mkdir(parents=True)
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files:\n  - split: train_prefs\n    path: data/*\n---\n"
    )
    for shard in "01":
        chat = [{"content": f"Q{shard}", "role": "user"}]
        fields = {name: [*chat, {"content": name, "role": "assistant"}] for name in ("chosen", "rejected")}
        table = pyarrow.Table.from_pylist([{"prompt": f"Q{shard}", **fields, "score_chosen": 8.5}])
        pyarrow.parquet.write_table(table, folder / "data" / f"{shard}.parquet")
    source = HubSource(hub=str(folder), subset="main", split="train_prefs")
    pairs = [pair for _, pair in view_rows(source.read((), None), as_pair, False, Counter())]
    assert [(pair.prompt[0]["content"], pair.chosen) for pair in pairs] == [
        ("Q0", "chosen"),
        ("Q1", "chosen"),
    ]
    with pytest.raises(InputError, match="train_prefs"):
        next(source.model_copy(update={"split": "train"}).read((), None))
    (folder / "data" / "1.parquet").write_bytes(b"cut off")
    with pytest.raises(NodeError, match="broke off after 1 rows"):
        list(source.read((), None))
