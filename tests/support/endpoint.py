"""A local OpenAI-compatible server whose replies and faults a test scripts.

with serve(lambda messages: "yes", faults=[AnswerFault(429)]) as server:
    verdicts_of(GenerativeJudge(model="m", endpoint=server.url), prompts, replies)
"""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class AnswerFault:
    """A raw response. Status 0 drops the connection; `hang` sends nothing until the server stops."""

    status: int = 0
    body: str = ""
    headers: dict = field(default_factory=dict)
    hang: bool = False
    drip: bytes = b""
    """Sent in place of a response, and followed by a byte at a time until the server stops."""


def finished(text, reason, **message):
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": reason}
    return AnswerFault(200, json.dumps({"choices": [choice]}))


def rejected(message, code=None, param=None, status=400):
    return AnswerFault(status, json.dumps({"error": {"message": message, "code": code, "param": param}}))


@dataclass
class Server:
    url: str = ""
    requests: list = field(default_factory=list)
    """One dict per request received: `path`, `authorization`, all `headers` and the JSON `body`."""


@contextmanager
def serve(reply, faults=(), check=lambda body: None):
    """The first requests get `faults`; later ones get `reply(messages)`, which is a text or a AnswerFault.

    `check` may give a AnswerFault for a request's body. At /completions, `reply` gets the prompt.
    """
    server, waiting, lock, stopping = Server(), list(faults), threading.Lock(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                server.requests.append(
                    {
                        "path": self.path,
                        "authorization": self.headers["Authorization"],
                        "headers": dict(self.headers),
                        "body": body,
                    }
                )
                fault = waiting.pop(0) if waiting else None
            raw = self.path.endswith("/v1/completions")
            result = fault or check(body) or reply(body["prompt" if raw else "messages"])
            if not isinstance(result, AnswerFault):
                message = {"role": "assistant", "content": result}
                result = AnswerFault(
                    200, json.dumps({"choices": [{"text": result} if raw else {"message": message}]})
                )
            if result.drip:
                with suppress(OSError):
                    self.wfile.write(result.drip)
                    while not stopping.wait(0.02):
                        self.wfile.write(b" ")
            elif result.hang:
                stopping.wait()
            elif result.status:
                payload = result.body.encode()
                self.send_response(result.status)
                for name, value in {"Content-Length": len(payload), **result.headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(payload)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        server.url = f"http://127.0.0.1:{http.server_port}/v1"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            stopping.set()
            http.shutdown()
