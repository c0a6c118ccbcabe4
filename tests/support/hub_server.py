"""A stand-in for the Hub, which serves folders as the revisions of models and data sets."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

ROUTE = re.compile(r"/(?:api/)?(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/([^/]+)/([^/]+)/?(.*)|/refs)?")


def commit_of(repository, revision):
    return hashlib.sha1(f"{repository}@{revision}".encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        route = ROUTE.fullmatch(unquote(address.path))
        repository, action, revision, name = route.groups("") if route else ("",) * 4
        self.server.requests.append((repository, action, name))
        self.commit = self.root = None
        for branch, folder in self.server.repositories.get(repository, {}).items():
            if (revision or "main") in (branch, commit := commit_of(repository, branch)):
                self.commit, self.root = commit, folder
        if address.path.endswith("/refs") and repository in self.server.repositories:
            names = self.server.repositories[repository]
            refs = [
                {"name": n, "ref": f"refs/heads/{n}", "targetCommit": commit_of(repository, n)} for n in names
            ]
            self.send({"branches": refs, "tags": [], "converts": []})
        elif action in ("", "revision") and next(self.server.refusals, False):
            self.reply(429, b"")
        elif not self.root:
            known = repository in self.server.repositories
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"})
        elif action in ("", "revision"):
            files = [self.sibling(path) for path in self.root.rglob("*.*")]
            self.send({"id": repository.removeprefix("datasets/"), "sha": self.commit, "siblings": files})
        elif action == "paths-info":
            self.send([self.entry(self.root / name) for name in form["paths"] if (self.root / name).exists()])
        elif action == "tree" and (self.root / name).is_dir():
            deep = parse_qs(address.query).get("recursive", [""])[0].lower() == "true"
            self.send([self.entry(path) for path in sorted((self.root / name).glob("**/*" if deep else "*"))])
        elif action == "resolve" and (self.root / name).is_file():
            low, _, high = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            content = (self.root / name).read_bytes()
            tag = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
            body = content[int(low) : int(high) + 1 if high else None]
            self.server.sent += [(name, len(body))] if self.command == "GET" else []
            self.reply(206 if "Range" in self.headers else 200, body, tag)
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def sibling(self, path):
        file = {"rfilename": str(path.relative_to(self.root))}
        if self.server.digests and path.suffix == ".safetensors":
            file["lfs"] = {
                "sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
                "size": 1,
                "pointerSize": 1,
            }
        return file

    def entry(self, path):
        kind, name = "file" if path.is_file() else "directory", str(path.relative_to(self.root))
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": self.commit}

    def send(self, content):
        self.reply(200, json.dumps(content).encode())

    def reply(self, status, body, headers=None):
        self.send_response(status)
        common = {"Content-Length": len(body)} | ({"X-Repo-Commit": self.commit} if self.commit else {})
        for name, value in (common | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def log_message(self, *args):
        pass


@contextmanager
def serving_hub(repositories, digests=False):
    """Takes the folder of each revision, by `owner/model` or `datasets/owner/name`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.requests, server.digests = repositories, [], digests
        # Each answer's file and bytes, and whether each request for a repository's info gets a 429.
        server.sent, server.refusals = [], iter(())
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
