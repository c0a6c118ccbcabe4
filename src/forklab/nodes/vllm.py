"""Sampling an eval's replies from `vllm serve`, which runs as a program for as long as the eval takes."""

import gc
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import openai

from forklab.errors import NodeError
from forklab.evals.base import BaseEval
from forklab.evals.items import EvalContext, Item, Measurement
from forklab.model.sample import Sample, Sampling
from forklab.model.size import context_length
from forklab.nodes.supervisor import Supervisor
from forklab.redaction import output_redactor, redact_output
from forklab.store.atomic import read_json
from forklab.study.code import Vllm

_LINES_SHOWN, _LONGEST_LINE = 20, 300
_SECONDS_BETWEEN_ASKING, _SECONDS_TO_ANSWER, _SECONDS_TO_DIE = 0.1, 10, 2
# These describe forklab's own group of ranks, which vLLM must not try to join.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_REQUESTS_AT_ONCE = 256  # A request has one seed, so each reply takes one. vLLM batches them.
# Whatever a request leaves out may be filled from the server's or the checkpoint's defaults.
_PLAIN_SAMPLING: dict[str, Any] = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    # Without this, vLLM also stops at the end tokens of the checkpoint's generation config.
    "ignore_eos": True,
    "add_special_tokens": False,
}


@dataclass(frozen=True)
class VllmServer:
    settings: Vllm
    process: "subprocess.Popen[bytes]"
    client: openai.OpenAI
    model: str  # The name that it serves the checkpoint under.
    log: Path

    def failure(self, problem: str) -> NodeError:
        """An error with the end of the log. A dying server drops connections first, so this waits for it."""
        with suppress(subprocess.TimeoutExpired):
            problem = f"ended with status {self.process.wait(_SECONDS_TO_DIE)}."
        lines = self.log.read_text(errors="replace").splitlines()
        # The engine's own traceback has the cause, and the long one of the web server follows it.
        causes = [line for line in lines[:-_LINES_SHOWN] if "Error: " in line][-3:]
        shown = [*causes, "…", *lines[-_LINES_SHOWN:]] if causes else lines[-_LINES_SHOWN:]
        text = "\n".join([f"vLLM {problem} Its output is in {self.log}, and ends:", *shown])
        hidden = redact_output(text, [*self.settings.command, *self.settings.args]).splitlines()
        return NodeError("\n".join([hidden[0], *(line[:_LONGEST_LINE] for line in hidden[1:])]))

    def context(self) -> int | None:
        """The most tokens of a prompt and its reply, which `--max-model-len` may have lowered."""
        return next((getattr(model, "max_model_len", None) for model in self.client.models.list()), None)

    def version(self) -> str:
        return self.client.get(str(self.client.base_url.join("/version")), cast_to=dict[str, str])["version"]


@contextmanager
def serving(settings: Vllm, ctx: EvalContext, log: Path) -> Iterator[VllmServer]:
    """The server and all that it starts end with the block, or with this process if that is killed."""
    # The random model name tells this server from any other on the port. The key keeps other users out.
    port, model, key = _free_port(), f"forklab-{secrets.token_hex(8)}", secrets.token_hex(16)
    arguments = [
        *settings.program(),
        *("serve", str(ctx.path), "--host", "127.0.0.1", "--port", str(port), "--served-model-name", model),
        *("--generation-config", "vllm", "--skip-tokenizer-init"),
        # A multimodal model would need its tokenizer for the inputs other than text.
        *(["--language-model-only"] if "text_config" in (read_json(ctx.path / "config.json") or {}) else []),
        # Left to itself, vLLM would turn fp32 weights into 16 bits.
        *("--dtype", "bfloat16" if ctx.precision == "bf16" else "float32"),
        *(["--trust-remote-code"] if ctx.trust_remote_code else []),
        *settings.args,
    ]
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _RANK_VARIABLES and not name.startswith("TORCHELASTIC_")
    }
    environment = {"VLLM_NO_USAGE_STATS": "1"} | inherited | {"VLLM_API_KEY": key}
    _release_gpu_memory()
    # A proxy in the environment must not be asked for a loopback address.
    direct = openai.DefaultHttpxClient(trust_env=False, follow_redirects=False)
    url = f"http://127.0.0.1:{port}/v1"
    with openai.OpenAI(base_url=url, api_key=key, timeout=settings.timeout, http_client=direct) as client:
        process = Supervisor(
            arguments, ctx.folder, environment, log, output_redactor([*arguments, "--api-key", key])
        )
        try:
            server = VllmServer(settings, process, client, model, log)
            _wait_until_ready(server)
            yield server
        finally:
            process.communicate()


def _wait_until_ready(server: VllmServer) -> None:
    deadline = time.monotonic() + server.settings.timeout
    client = server.client.with_options(
        max_retries=0, timeout=min(_SECONDS_TO_ANSWER, server.settings.timeout)
    )
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(openai.APIError):
            if any(model.id == server.model for model in client.models.list()):
                return
        time.sleep(_SECONDS_BETWEEN_ASKING)
    raise server.failure(f"was not ready within {server.settings.timeout:g} s. Raise vllm.timeout.")


def _release_gpu_memory() -> None:
    """A warm worker still holds what it trained with, and vLLM asks for most of the card."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def measure_with_vllm(
    settings: Vllm, eval: BaseEval, items: list[Item], ctx: EvalContext, log: Path
) -> tuple[Measurement, str]:
    """The eval's measurement, and vLLM's version."""
    with serving(settings, ctx, log) as server:
        try:
            context = server.context() or context_length(read_json(ctx.path / "config.json"))
            sampler = VllmSampler(server, context)
            version = server.version()
            measurement = eval.measure(items, replace(ctx, outside_sampler=sampler))
        except openai.APITimeoutError:
            raise server.failure(
                f"gave no reply within {settings.timeout:g} s. Raise vllm.timeout."
            ) from None
        except openai.APIError as error:
            raise server.failure(f"failed a request: {str(error).rstrip('.')}.") from None
    if not sampler.used:
        raise NodeError(
            f"The eval kind '{eval.kind}' does not sample with `ctx.sample`, so vLLM cannot serve it."
        )
    return measurement, version


class VllmSampler:
    def __init__(self, server: VllmServer, context: int | None = None) -> None:
        self._server, self.used = server, False
        self._context = context and context - 1  # vLLM also counts a reply's last token.

    def __call__(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        seeds: Sequence[int],
        on_progress: Callable[[int, int], None] | None = None,
    ) -> list[Sample]:
        self.used, samples, pool = True, [], ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            for sample in pool.map(self._draw, prompts, [sampling] * len(prompts), seeds):
                samples.append(sample)
                if on_progress:
                    on_progress(len(samples), len(prompts))
        finally:
            # After a failure, the requests that are under way end when the server is stopped.
            pool.shutdown(wait=False, cancel_futures=True)
        return samples

    def _draw(self, prompt: Sequence[int], sampling: Sampling, seed: int) -> Sample:
        limit = sampling.limit(prompt, self._context)
        request = _PLAIN_SAMPLING | {
            "model": self._server.model,
            "prompt": list(prompt),
            "max_tokens": limit,
            "temperature": sampling.temperature,
            "seed": seed,
            "stop_token_ids": sorted(sampling.stop_ids),
            "return_token_ids": True,
        }
        # The client deprecates its own method for this path, which also lacks most of these fields.
        (choice,) = self._server.client.post("/completions", body=request, cast_to=dict[str, Any])["choices"]
        if (tokens := choice.get("token_ids")) is None:
            raise self._server.failure("returned no token ids. Upgrade it: it needs `return_token_ids`.")
        if choice.get("prompt_token_ids") != request["prompt"]:
            raise self._server.failure("read another prompt than it was sent. Check vllm.args.")
        stops = [at + 1 for at, token in enumerate(tokens) if token in sampling.stop_ids]
        if len(tokens) != min([*stops, limit]):
            raise self._server.failure(
                f"ended a reply after {len(tokens)} tokens ({choice.get('finish_reason')}), neither at the "
                f"first stop token nor at max_new_tokens ({limit}). Check vllm.args."
            )
        return Sample(tokens, bool(stops))
