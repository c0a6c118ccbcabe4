"""Sources at fsspec addresses, against an S3 server that the tests start on this machine."""

import bz2
import gzip
import json
import socket
import sys
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from support.studies import one_stage_study, run_tiny

import forklab
from forklab.data.rows import stop
from forklab.data.sources.file import FileSource, UrlSource
from forklab.data.sources.pinned import pin_source
from forklab.data.sources.tokens import TokenArraySource
from forklab.errors import InputError
from forklab.store.keys import UNRESOLVED
from forklab.store.store import Store

s3fs, boto3, moto = map(pytest.importorskip, ("s3fs", "boto3", "moto.server"))
SECRET = "dummy-s3cret"
STAGE = {"kind": "pretrain", "data": "web", "tokens": 40, "seq_len": 16}


@pytest.fixture(scope="module")
def endpoint():
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(autouse=True)
def only_this_machine(endpoint, monkeypatch, tmp_path):
    """No test may look for a bucket or for credentials anywhere else."""
    settings = {
        **dict.fromkeys(("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), endpoint),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), str(tmp_path / "absent")),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.setitem(fsspec.config.conf, "s3", {})


class Bucket:
    def __init__(self, endpoint):
        self.client, self.name = boto3.client("s3", endpoint_url=endpoint), uuid.uuid4().hex
        self.client.create_bucket(Bucket=self.name)
        self.url, self.downloads = f"s3://{self.name}", []

    def put(self, key, body):
        body = json.dumps({"text": body}).encode() if isinstance(body, str) else body
        self.client.put_object(Bucket=self.name, Key=key, Body=body)


@pytest.fixture
def bucket(endpoint, only_this_machine, monkeypatch):
    bucket, get_file = Bucket(endpoint), s3fs.S3FileSystem._get_file

    async def counted(self, path, *args, **options):
        bucket.downloads.append(path.partition("/")[2])
        return await get_file(self, path, *args, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_get_file", counted)
    return bucket


def pinned(source, folder, fetch=True):
    (store := Store(folder / "store")).create()
    return pin_source("web", source, folder, store, fetch)


def texts(source, folder):
    pin = pinned(source, folder)
    return [row.get("text") for row in pin.settings.read(pin.files, stop)]


def test_objects_folders_and_globs_give_what_the_same_files_do(bucket, tmp_path, caplog):
    files = {
        name: json.dumps({"text": name}).encode() for name in ("b.jsonl", "a/z.jsonl", "a-b.jsonl", "_c.json")
    }
    files |= {"a/y.jsonl.gz": gzip.compress(b'{"text": "packed"}'), "README.md": b"Read me", "x.png": b"x"}
    bucket.put("web/", b"")
    bucket.put("web-2/other.jsonl", "other")
    for name, body in files.items():
        bucket.put(f"web/{name}", body)
        (tmp_path / "web" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "web" / name).write_bytes(body)
    for pattern in ("web", "web/", "web/*.jsonl", "web/**/*.jsonl", "web/a*", "web/b.jsonl"):
        remote, local = FileSource(path=f"{bucket.url}/{pattern}"), FileSource(path=pattern)
        assert texts(remote, tmp_path) == texts(local, tmp_path)
        assert pinned(remote, tmp_path).id == pinned(local, tmp_path).id
    assert len(bucket.downloads) == len(set(bucket.downloads)) == 4
    assert f"{bucket.url}/web: passed over 'README.md', '_c.json' (hidden" in caplog.text
    assert f"{bucket.url}/web: passed over 'x.png' (no known ending" in caplog.text


def test_a_remote_folder_passes_over_what_a_local_one_does(bucket, tmp_path):
    names = [
        "a.jsonl",
        "a.jsonl.bz2",
        "b.arrow",
        "cache-1.arrow",
        "dataset_info.json",
        "_old/c.jsonl",
        "d/e.txt",
    ]
    for name in names:
        bucket.put(f"web/{name}", body := bz2.compress(b"{}") if name.endswith(".bz2") else b"{}")
        (tmp_path / "web" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "web" / name).write_bytes(body)
    for path in ("web", f"{bucket.url}/web"):
        found = pinned(FileSource(path=path), tmp_path).files
        assert [Path(file).name for file in found] == ["a.jsonl", "b.arrow", "e.txt"]


def test_only_a_changed_object_is_downloaded_again(bucket, tmp_path):
    bucket.put("a.jsonl", "one")
    bucket.put("b.jsonl", "two")
    source = FileSource(path=f"{bucket.url}/*.jsonl")
    assert pinned(source, tmp_path, fetch=False).id.startswith(UNRESOLVED) and not bucket.downloads
    first = pinned(source, tmp_path).id
    bucket.put("a.jsonl", "one")
    assert pinned(source, tmp_path, fetch=False).id == first
    bucket.put("b.jsonl", "owt")
    assert pinned(source, tmp_path, fetch=False).id.startswith(UNRESOLVED)
    assert texts(source, tmp_path) == ["one", "owt"] and pinned(source, tmp_path).id != first
    assert bucket.downloads == ["a.jsonl", "b.jsonl", "b.jsonl"]


def test_an_object_that_changes_during_its_download_is_not_kept(bucket, tmp_path, monkeypatch):
    bucket.put("a.jsonl", "one")
    get_file = s3fs.S3FileSystem._get_file

    async def overtaken(*args, **options):
        bucket.put("a.jsonl", "two")
        await get_file(*args, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_get_file", overtaken)
    with pytest.raises(InputError, match="changed while it was downloaded"):
        pinned(FileSource(path=bucket.url), tmp_path)
    assert {file.suffix for file in (tmp_path / "store" / "downloads").rglob("*")} == {".lock"}


def test_url_checks_digests_and_megatrons_index_comes_along(bucket, tmp_path):
    bucket.put("a.jsonl", "one")
    assert texts(UrlSource(url=f"{bucket.url}/a.jsonl"), tmp_path) == ["one"]
    with pytest.raises(InputError, match="has SHA-256"):
        pinned(UrlSource(url=f"{bucket.url}/a.jsonl", sha256="0" * 64), tmp_path)
    index = b"MMIDIDX\0\0" + np.array((1, 8, 1, 2, 3, 0, 0, 1), "u8,u1,u8,u8,i4,i8,i8,i8").tobytes()
    bucket.put("ids/a.idx", index)
    bucket.put("ids/a.bin", np.array([5, 6, 7], "u2").tobytes())
    for pattern in ("ids", "ids/a.bin"):
        pin = pinned(TokenArraySource(tokens_path=f"{bucket.url}/{pattern}"), tmp_path)
        assert ([Path(file).name for file in pin.files], pin.settings.tokens) == (["a.bin", "a.idx"], 3)
    assert len(bucket.downloads) == 3


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("{}/absent.jsonl", "does not exist"),
        ("{}-absent/a.jsonl", "does not exist"),
        ("{}/*.csv", "No object matches"),
        ("{}/pictures", "holds no data files"),
        ("{}/saved", "save_to_disk"),
        ("nothing://a.jsonl", "no protocol 'nothing'"),
    ],
)
def test_an_address_that_leads_to_no_rows_is_refused(bucket, tmp_path, address, message):
    for key in ("pictures/a.png", "saved/train/state.json", "saved/train/dataset_info.json"):
        bucket.put(key, b"{}")
    with pytest.raises(InputError, match=message):
        pinned(FileSource(path=address.format(bucket.url)), tmp_path, fetch=False)


@pytest.mark.parametrize("pattern", ["a.jsonl", "*.jsonl"])
@pytest.mark.parametrize("lack", ["s3fs", "credentials", "network"])
def test_without_access_a_run_says_why_and_uses_no_old_copy(bucket, tmp_path, monkeypatch, lack, pattern):
    async def nothing(self):
        return None

    bucket.put("a.jsonl", "one")
    source = FileSource(path=f"{bucket.url}/{pattern}")
    pinned(source, tmp_path)
    message = {"s3fs": "'s3' extra", "credentials": "no usable credentials", "network": "request failed"}[
        lack
    ]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if lack == "s3fs":
            monkeypatch.setitem(sys.modules, "s3fs", None)
        elif lack == "credentials":
            monkeypatch.setattr("aiobotocore.credentials.AioCredentialResolver.load_credentials", nothing)
        else:
            monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InputError, match=message):
            pinned(source, tmp_path)
        assert pinned(source, tmp_path, fetch=False).id.startswith(UNRESOLVED)


@pytest.mark.parametrize("pattern", ["set/", "set/*.jsonl"])
def test_the_test_split_of_a_remote_folder_is_not_downloaded(bucket, tmp_path, pattern):
    for name in ("train", "test"):
        bucket.put(f"set/{name}.jsonl", name)
    pinned(FileSource(path=f"{bucket.url}/{pattern}"), tmp_path)
    assert bucket.downloads == ["set/train.jsonl"]


def test_a_refusal_is_told_from_a_missing_object(bucket, tmp_path):
    bucket.put("a.jsonl", "one")
    rule = {
        "Effect": "Deny",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{bucket.name}/*",
    }
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=json.dumps({"Statement": [rule]}))
    with pytest.raises(InputError, match="access is denied"):
        pinned(FileSource(path=bucket.url), tmp_path)


@pytest.mark.parametrize("key", ["path", "url", "tokens_path"])
@pytest.mark.parametrize(
    "address", [f"s3://me:{SECRET}/+x@bucket/a.jsonl", f"s3://bucket/a.jsonl?sig={SECRET}"]
)
def test_a_secret_in_an_address_is_refused_unquoted(tmp_path, key, address):
    with pytest.raises(InputError, match="password or a query") as caught:
        forklab.plan(one_stage_study(tmp_path, STAGE), store=tmp_path, set={"data.other": {key: address}})
    assert SECRET not in str(caught.value)


def test_a_study_runs_from_a_bucket_and_leaves_no_secret(bucket, tmp_path, caplog):
    bucket.put("web/a.jsonl", "It rains on the plain. " * 9)
    study = one_stage_study(tmp_path / "study", STAGE, data={"web": {"path": f"{bucket.url}/web/"}})
    assert not run_tiny(study).failures
    assert not forklab.plan(study, store=study.parent / "store").pending
    assert bucket.downloads == ["web/a.jsonl"] and SECRET not in caplog.text
    assert not [
        file for file in study.parent.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()
    ]


def test_another_file_system_is_read_alike(tmp_path):
    memory, address = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    for text in ("one", "two"):
        memory.pipe(f"{address}/a.txt", text.encode())
        assert texts(FileSource(path=address), tmp_path) == [text]
    memory.rm(address, recursive=True)
