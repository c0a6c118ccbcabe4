"""A stand-in for `vllm serve`, with the behaviour that vLLM's source gives these flags and fields.

It runs a one-layer Llama in numpy, so it starts quickly and shares no code with forklab's sampler. It notes
what it is given in the folder that it runs in, and FAULT names a way to go wrong.
"""

import argparse
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

FAULT = os.environ.get("FAULT")
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("command", choices=["serve"])
parser.add_argument("model", type=Path)
parser.add_argument("--host", choices=["127.0.0.1"], required=True)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--dtype", choices=["float32", "bfloat16"], required=True)
parser.add_argument("--generation-config", default="auto")
parser.add_argument("--skip-tokenizer-init", action="store_true")
parser.add_argument("--language-model-only", action="store_true")
for flag in ("--served-model-name", "--hf-token", "--max-num-seqs"):
    parser.add_argument(flag)
args = parser.parse_args()
config, weights = (
    json.loads((args.model / "config.json").read_text()),
    load_file(args.model / "model.safetensors"),
)
multimodal, config = "vision_config" in config, config.get("text_config", config)
if multimodal and args.skip_tokenizer_init and not args.language_model_only:
    parser.error("a multimodal model needs its tokenizer, unless it is served for text only")
# The checkpoint is taken to come with defaults that would change every reply.
DEFAULTS, OTHER_ENDS = {"top_k": 1} if args.generation_config == "auto" else {}, set(range(0, 1000, 2))


def note(file, entry):
    with Path(file).open("a") as notes:
        notes.write(json.dumps(entry) + "\n")


def logits(tokens):
    if multimodal:  # Only a Llama of one layer is really computed.
        return np.zeros(config["vocab_size"])

    def norm(x, name):
        return (
            x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]
        )

    def linear(x, name):
        return x @ weights[f"model.layers.0.{name}_proj.weight"].T

    def rotate(x_THD):
        half = x_THD.shape[-1] // 2
        rates = config["rope_parameters"]["rope_theta"] ** (-np.arange(half) / half)
        turned = (x_THD[..., :half] + 1j * x_THD[..., half:]) * np.exp(
            1j * np.arange(len(tokens))[:, None, None] * rates
        )
        return np.concatenate([turned.real, turned.imag], -1)

    table = weights["model.embed_tokens.weight"]
    x = norm(table[tokens], "model.layers.0.input_layernorm")
    q, k, v = (linear(x, f"self_attn.{n}").reshape(len(tokens), -1, config["head_dim"]) for n in "qkv")
    scores = np.exp(np.einsum("hd,thd->ht", rotate(q)[-1], rotate(k)) / np.sqrt(config["head_dim"]))
    mixed = np.einsum("ht,thd->hd", scores / scores.sum(1, keepdims=True), v)
    last = table[tokens[-1]] + linear(mixed.ravel(), "self_attn.o")
    x = norm(last, "model.layers.0.post_attention_layernorm")
    gate = linear(x, "mlp.gate")
    last = last + linear(gate / (1 + np.exp(-gate)) * linear(x, "mlp.up"), "mlp.down")
    return norm(last, "model.norm") @ weights.get("lm_head.weight", table).T


def complete(request):
    request = {"max_tokens": 16, "temperature": 1.0} | DEFAULTS | request
    prompt, tokens, rng = request["prompt"], [], np.random.default_rng(request.get("seed"))
    stops = set(request.get("stop_token_ids", ())) | (set() if request.get("ignore_eos") else OTHER_ENDS)
    while len(tokens) < (1 if FAULT == "capped" else request["max_tokens"]) and not stops & {*tokens[-1:]}:
        scores = logits(prompt + tokens)
        noise = 0 if request.get("top_k") == 1 else request["temperature"] * rng.gumbel(size=len(scores))
        tokens.append(int((scores + noise).argmax()))
    choice = {"index": 0, "text": "", "finish_reason": "stop" if tokens[-1] in stops else "length"}
    ids = {"token_ids": tokens, "prompt_token_ids": [0, *prompt] if FAULT == "bos" else prompt}
    return {"choices": [choice | ids if request.get("return_token_ids") and FAULT != "old" else choice]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        models = {"data": [{"id": "another" if FAULT == "another" else args.served_model_name}]}
        self.answer(200, {"/v1/models": models, "/version": {"version": "stand-in"}}[self.path])

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note("requests.jsonl", request)
        if FAULT == "dies":
            print("EngineDeadError: the engine is gone", flush=True)
            os._exit(3)
        if FAULT == "hangs":
            time.sleep(600)
        fits = len(request["prompt"]) + request["max_tokens"] <= config["max_position_embeddings"]
        if (self.path, request["model"], fits) != (
            "/v1/completions",
            args.served_model_name,
            True,
        ) or FAULT == "400":
            return self.answer(400, {"error": {"message": "maximum context length"}})
        return self.answer(200, complete(request))

    def answer(self, status, content):
        if self.headers["Authorization"] != f"Bearer {os.environ['VLLM_API_KEY']}":
            status, content = 401, {}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


note("servers.jsonl", {"pid": os.getpid(), "argv": sys.argv[1:], "rank": os.environ.get("RANK")})
if FAULT == "start":
    print(f"ValueError: no free memory with {args.hf_token}", *["  a frame"] * 50, sep="\n")
    sys.exit("RuntimeError: the engine did not start")
ThreadingHTTPServer.request_queue_size = 512
ThreadingHTTPServer((args.host, args.port), Handler).serve_forever()
