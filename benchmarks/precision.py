"""What bf16 and fused attention do to a model's gradient, on the first four documents of a file.

python benchmarks/precision.py corpus.jsonl EleutherAI/pythia-14m HuggingFaceTB/SmolLM2-135M
"""

import json
import sys
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from forklab.model.device import Compute
from forklab.model.load import load_model
from forklab.model.precision import compare_with_fp32, largest_attention_score
from forklab.model.scorer import Scorer
from forklab.nodes.precision import is_sound
from forklab.text.examples import document_example
from forklab.text.tokenizer import load_renderer


def gradient(model, examples, attention):
    model.zero_grad()
    with attention:
        for example in examples:
            logits = model(torch.tensor(example.inputs)[None]).logits[0]
            torch.nn.functional.cross_entropy(
                logits, torch.tensor(example.labels), reduction="sum"
            ).backward()
    return torch.cat([weight.grad.flatten().double() for weight in model.parameters()])


def main(corpus, *names):
    with Path(corpus).open(encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in islice(lines, 4)]
    print("| Model | Error, nats | Cosine | `auto` | Largest score | Fused | Plain |\n|" + " --- |" * 7)
    for name in names:
        examples = [document_example(tokens[:129]) for tokens in load_renderer(name).documents(texts)]
        error, cosine = compare_with_fp32(load_model(name), "cpu", [[example] for example in examples])
        model = load_model(name)
        exact = gradient(load_model(name).double(), examples, sdpa_kernel(SDPBackend.MATH))
        fused, plain = (
            (gradient(model, examples, attention) - exact).norm() / exact.norm()
            for attention in (nullcontext(), sdpa_kernel(SDPBackend.MATH))
        )
        print(
            f"| {name} | {error:.2f} | {cosine:.3f} | {'bf16' if is_sound(error, cosine) else 'fp32'} "
            f"| {largest_attention_score(Scorer(model, Compute())):,.0f} | {fused:.1e} | {plain:.1e} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
