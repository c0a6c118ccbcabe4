"""Local copies of files at web addresses and at fsspec addresses such as `s3://`.

A web address is downloaded once, or taken from the folder that FORKLAB_MIRROR names. An fsspec address is
listed on every run, and each version of an object is downloaded once.
"""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from forklab.data.readers.folders import FolderWalk
from forklab.data.readers.splits import one_split
from forklab.errors import InputError, require
from forklab.store.atomic import flush_to_disk
from forklab.store.keys import digest_of, file_digest
from forklab.store.locks import file_lock
from forklab.store.store import Store
from forklab.study.spec import format_bytes

TIMEOUT_SECONDS = 30.0

_ADDRESS = re.compile(r"[a-zA-Z][\w+]+(::\w+)*://")
_SECRET = re.compile(r"://[^/]*:.*@|\?[\w-]+=")
# What file systems call the version of an object. Versions that depend on the bytes alone come first.
_VERSIONS = (
    *("ETag", "md5Hash", "etag", "blob_id"),
    *("mtime", "LastModified", "last_modified", "modify", "created"),
)

_log = logging.getLogger(__name__)
# Without a handler, Python would print the bare name of stamina's event at each retry.
logging.getLogger("stamina").addHandler(logging.NullHandler())


class _Unreachable(InputError):
    """A failure that may pass, since nothing is known to be wrong with the address itself."""


def is_remote(address: str) -> bool:
    return bool(_ADDRESS.match(address))


def is_web(address: str) -> bool:
    return address.strip().lower().startswith(("http://", "https://"))


def check_addresses(addresses: tuple[str, ...]) -> tuple[str, ...]:
    """Validates a setting. Plans, reports and jobs show its addresses, so they may hold no secret."""
    for address in filter(is_remote, addresses):
        if is_web(address):
            raise ValueError("a web address cannot be listed. Download its file, or name it with `url`")
        if "::" in address:
            raise ValueError("addresses that are chained with '::' are not read. Name the objects themselves")
        if _SECRET.search(address):
            raise ValueError(
                "the address holds a password or a query. Give credentials in the environment, "
                "such as AWS_PROFILE or FSSPEC_SFTP_PASSWORD"
            )
    return addresses


def public_url(url: str) -> str:
    """The address without its user, password and query, any of which may be a secret."""
    parts = _split(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.partition(';')[0]}"


def check_digest(path: Path, digests: Collection[str], name: str) -> None:
    if digests and (found := file_digest(path)) not in digests:
        raise InputError(
            f"{name} has SHA-256 {found}, not {' or '.join(sorted(digests))}. "
            "If this is the file that you mean, add its digest to `sha256`."
        )


def parse_digests(name: str, sha256: tuple[str, ...]) -> set[str]:
    digests = {digest.strip().lower().removeprefix("sha256:") for digest in sha256}
    if not all(re.fullmatch("[0-9a-f]{64}", digest) for digest in digests):
        raise InputError(f"{name}: a `sha256` must be 64 hexadecimal digits.")
    return digests


def _download(copy: Path, is_here: Callable[[], object], transfer: Callable[[Path], None]) -> None:
    """Has `transfer` write a file, which becomes `copy` only if it ends without an error."""
    copy.parent.parent.mkdir(parents=True, exist_ok=True)
    # The lock makes a fixed name safe, and the next run overwrites what a killed run left under that name.
    scratch = copy.parent.with_suffix(".partial")
    with file_lock(copy.parent.with_suffix(".lock")):
        if is_here():  # Another process downloaded it while this one waited.
            return
        try:
            transfer(scratch)
            flush_to_disk(scratch)
            copy.parent.mkdir(exist_ok=True)
            scratch.replace(copy)
        finally:
            scratch.unlink(missing_ok=True)


def _safe_name(name: str) -> str:
    return name.replace("\x00", "_").lstrip(".")[-80:] or "download"


def web_copy(url: str, sha256: tuple[str, ...], cache: Path, fetch: bool = True) -> Path | None:
    """The file at a web address, with one of the digests if any are given.

    Unless `fetch`, the network is not used, and a file that is not here yet gives None.
    """
    digests = parse_digests(public_url(url), sha256)
    if mirror := os.environ.get("FORKLAB_MIRROR"):
        if not Path(mirror).is_dir():
            raise InputError(f"FORKLAB_MIRROR is '{mirror}', which is not a folder. Correct or unset it.")
        if (copy := Path(mirror).absolute() / _file_name(url)).is_file():
            check_digest(copy, digests, f"{copy} (from FORKLAB_MIRROR)")
            return copy
    address = f"{public_url(url)}?{_split(url).query}"
    copy = cache / hashlib.sha256(address.encode()).hexdigest()[:24] / _file_name(url)

    def is_here() -> bool:
        return copy.is_file() and (not digests or file_digest(copy) in digests)

    def transfer(scratch: Path) -> None:
        import stamina

        for attempt in stamina.retry_context(_Unreachable, attempts=3, timeout=None, wait_initial=0.5):
            with attempt:
                _get_url(url, scratch)
        check_digest(scratch, digests, public_url(url))

    if not is_here():
        if not fetch:
            return None
        _download(copy, is_here, transfer)
    return copy


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url.strip())
        # An unescaped "/" in a password puts the rest of it in the path, and makes the port invalid.
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and url.strip().isprintable()
        ):
            return parts
    except ValueError:
        pass
    raise InputError("A `url` is not an http:// or https:// address. For a local file, use `path`.")


def _file_name(url: str) -> str:
    name = unquote(urlsplit(public_url(url)).path.rpartition("/")[2])
    return _safe_name(re.sub(r"[/\\\x00-\x1f]", "_", name))


def _get_url(url: str, scratch: Path) -> None:
    import httpx

    def failure(cause: str, may_pass: bool = False) -> InputError:
        return (_Unreachable if may_pass else InputError)(
            f"Cannot download {public_url(url)}: {cause}. Check the address and the network, "
            f"or put {_file_name(url)} in a folder and name that folder in FORKLAB_MIRROR."
        )

    headers = {"Accept-Encoding": "identity"}  # The digest must be the file's, not a compressed transfer's.
    try:
        with httpx.stream(
            "GET", url.strip(), headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
        ) as response:
            if (status := response.status_code) != 200:
                raise failure(f"the server answered {status}", status == 429 or response.is_server_error)
            with scratch.open("wb") as file:
                is_gzip = _file_name(url).endswith(".gz")
                file.writelines(response.iter_raw() if is_gzip else response.iter_bytes())
    # Only the kind of error is shown, since its text may quote the address.
    except httpx.TransportError as error:
        raise failure(f"the connection failed ({type(error).__name__})", may_pass=True) from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise failure(type(error).__name__) from None
    with scratch.open("rb") as written:
        if written.read(200).lstrip().lower().startswith((b"<!doctype html", b"<html")):
            raise failure("this is a web page, not the raw file")


class RemoteObject(NamedTuple):
    path: str  # The name that its file system uses.
    size: int
    version: str


def object_copies(
    address: str, store: Store, fetch: bool, endings: Collection[str], companion: Callable[[str], str]
) -> list[Path] | None:
    """The objects that an address names, as files in the store. None if some are not there and not `fetch`.

    `companion` maps an object's path to a second object to copy beside it, such as an index, or to "".
    """
    try:
        with _explaining(address):
            system, path = _open(address)
            groups = [
                _with_companion(system, each, companion) for each in _list(system, path, address, endings)
            ]
    except _Unreachable as error:
        if fetch:  # The copies in the store may be out of date.
            raise InputError(str(error)) from None
        _log.warning("%s", error)
        return None
    if not all(each.version for group in groups for each in group):
        _log.warning("%s gives no tags or times, so only a change in an object's size is noticed.", address)
    if absent := [group for group in groups if not _is_here(address, group, store)]:
        size = sum(each.size for each in set().union(*absent))
        _log.warning("%s: %s %s.", address, "downloading" if fetch else "a run downloads", format_bytes(size))
        if not fetch:
            return None
        store.downloads.mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(store.downloads).free):
            raise InputError(
                f"{address} needs {format_bytes(size)} in the store, and {format_bytes(free)} is free. "
                "Name fewer objects, or another --store."
            )
        for group in absent:
            for each, copy in zip(group, _copies(address, group, store), strict=True):
                transfer = partial(_get_object, system, each, address, copy.name)
                _download(copy, partial(_is_copy, each, copy), transfer)
    return [_copies(address, group, store)[0] for group in groups]


def _open(address: str) -> tuple[Any, str]:
    import fsspec

    protocol = address.partition("://")[0]
    try:
        if protocol in ("s3", "s3a"):
            require("s3fs", "s3")
        fsspec.get_filesystem_class(protocol)
    except (InputError, ImportError) as error:
        raise _Unreachable(f"Cannot read {address}: {str(error).rstrip('.')}.") from None
    except ValueError:
        raise InputError(f"Cannot read {address}: fsspec knows no protocol '{protocol}'.") from None
    # An instance remembers its listings, and would miss a change between two runs in one process.
    return fsspec.url_to_fs(address, skip_instance_cache=True)


@contextmanager
def _explaining(address: str) -> Iterator[None]:
    """Only the kind of an error is shown, since its text may quote a key or a signed address."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{address} does not exist. Check its spelling, and the endpoint.") from None
    except Exception as error:  # Each file system has errors of its own.
        kind = type(error).__name__
        if isinstance(error, OSError) and error.filename:  # This error is about the local disk.
            raise
        if isinstance(error, PermissionError):
            advice = "access is denied. Check the credentials, and that they may list and read it"
        elif re.search("Credential|Token|Profile", kind):
            advice = (
                f"no usable credentials were found ({kind}). For S3, set AWS_PROFILE, or AWS_ACCESS_KEY_ID "
                "and AWS_SECRET_ACCESS_KEY, or FSSPEC_S3_ANON=true for a public bucket"
            )
        else:
            advice = f"the request failed ({kind}). Check the address, the network and the endpoint"
        raise _Unreachable(f"Cannot read {address}: {advice}.") from None


class _ObjectWalk(FolderWalk):
    """Walks the listing of a remote folder, without reading any object."""

    def __init__(self, endings: Collection[str], address: str, objects: Collection[Path]) -> None:
        super().__init__(endings)
        self._address, self._folders = address, dict[Path, set[Path]]()
        for path in objects:
            for entry in (path, *path.parents[:-1]):
                self._folders.setdefault(entry.parent, set()).add(entry)

    def entries(self, folder: Path) -> list[Path]:
        return sorted(self._folders.get(folder, ()))

    def is_folder(self, entry: Path) -> bool:
        return entry in self._folders

    def listed(self, file: Path, key: str) -> None:
        if {"state.json", "dataset_info.json"} <= {
            entry.name for entry in self._folders.get(file.parent, ())
        }:
            raise InputError(
                f"{self._address} holds a data set from `save_to_disk`. Name the shards of one split, "
                "as in FOLDER/train/data-*.arrow."
            )

    def same_start(self, first: Path, second: Path) -> bool:
        return True  # A plan downloads nothing, so the names alone must tell a copy.


def _list(system: Any, path: str, address: str, endings: Collection[str]) -> list[RemoteObject]:
    if any(wildcard in path for wildcard in "*?["):
        if not (matches := list(system.glob(path, detail=True).values())):
            raise InputError(f"No object matches {address}.")
    else:
        matches = [system.info(path)]
    found: dict[str, RemoteObject] = {}
    for match in matches:
        is_folder = match["type"] == "directory"
        infos = _in_folder(system, match["name"], address, endings) if is_folder else [match]
        found |= {info["name"]: _as_object(info) for info in infos}
    if not found:
        raise InputError(f"{address} holds no data files.")
    names = {Path(name): name for name in sorted(found, key=lambda name: name.split("/"))}
    return [found[names[file]] for file in one_split(list(names), address)]


def _in_folder(system: Any, folder: str, address: str, endings: Collection[str]) -> list[dict[str, Any]]:
    infos = {
        Path(name).relative_to(folder): info
        for name, info in system.find(folder, detail=True).items()
        if info["type"] == "file" and not name.endswith("/")
    }
    walk = _ObjectWalk(endings, address, infos)
    found = [infos[name] for name in walk.files(Path())]
    walk.warn(Path(), address=address)
    return found


def _as_object(info: dict[str, Any]) -> RemoteObject:
    version = next((str(info[name]) for name in _VERSIONS if info.get(name)), "")
    return RemoteObject(info["name"], info["size"], version)


def _with_companion(system: Any, first: RemoteObject, companion: Callable[[str], str]) -> list[RemoteObject]:
    try:
        return [first, _as_object(system.info(path))] if (path := companion(first.path)) else [first]
    except FileNotFoundError:
        return [first]


def _copies(address: str, group: Sequence[RemoteObject], store: Store) -> list[Path]:
    """The path of an object on an FTP or SFTP server does not name the server, so the address adds that."""
    server = re.split(r"(?<![:/])/", address)[0]
    folder = store.downloads / digest_of([server, sorted(group)])
    return [folder / _safe_name(each.path.rpartition("/")[2]) for each in group]


def _is_here(address: str, group: Sequence[RemoteObject], store: Store) -> bool:
    return all(map(_is_copy, group, _copies(address, group, store)))


def _is_copy(listed: RemoteObject, copy: Path) -> bool:
    return copy.is_file() and copy.stat().st_size == listed.size


def _is_current(system: Any, listed: RemoteObject) -> bool:
    system.invalidate_cache()
    if _as_object(system.info(listed.path)) == listed:
        return True
    # Some file systems spell a version in another way when they list a folder.
    return listed in map(_as_object, system.ls(listed.path.rpartition("/")[0], detail=True))


def _get_object(system: Any, listed: RemoteObject, address: str, name: str, scratch: Path) -> None:
    with _explaining(f"{address} ({name})"):
        system.get_file(listed.path, str(scratch))
        unchanged = _is_current(system, listed)
    if not unchanged or scratch.stat().st_size != listed.size:
        raise InputError(f"{address}: {name} changed while it was downloaded. Run again.")
