"""Checking the bf16 fast path against plain fp32, and timing it beside transformers' Trainer. Offline."""

import gc
import math
import statistics
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from forklab.errors import require
from forklab.executors.machine import usable_cores
from forklab.model.device import Compute, configure_process, device_name, repeatable_backward
from forklab.model.load import load_model, quiet_transformers
from forklab.model.sample import Sampling, sample
from forklab.model.scorer import Scorer
from forklab.text.examples import Group, document_example, reply_example
from forklab.train.learner import Learner
from forklab.train.loop import train
from forklab.train.memory import choose_micro_batch
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.objectives.pretrain import PretrainStage
from forklab.train.ranks import Ranks
from forklab.train.resume import Checkpoints

H100_PEAK_TFLOPS = 989.0
_WARM_STEPS = 2


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    vocab: int
    seq_len: int
    batch_size: int
    steps: int


OLMO_2_1B = Shape(layers=16, width=2048, heads=16, vocab=100_352, seq_len=2048, batch_size=32, steps=8)
SMALL = Shape(layers=2, width=64, heads=4, vocab=512, seq_len=64, batch_size=2, steps=4)


def check_device(device: str, shape: Shape, peak_tflops: float) -> dict[str, Any]:
    require("accelerate", "gpu-check")
    quiet_transformers()
    configure_process(torch.get_num_threads() if device == "cpu" else usable_cores())
    result = {"device": device_name(device), **_errors(device)}
    close = result["fp32_gradient_error"] < 1e-3 and result["bf16_gradient_error"] < 0.05
    result["passed"] = close and result["decoding_agrees"] and result["repeats"]
    rng = np.random.default_rng(0)
    rows = rng.integers(0, shape.vocab, (shape.steps, shape.batch_size, shape.seq_len + 1))
    with tempfile.TemporaryDirectory() as scratch:
        folder, model = Path(scratch), _random_model(shape)
        parameters, config = model.num_parameters(), model.config
        model.save_pretrained(folder / "model")
        del model
        micro_batch = max(shape.seq_len, choose_micro_batch(config, parameters, device, "bf16", False))
        # The embedding is looked up, not multiplied; attention counts as in the PaLM paper.
        flops = 6 * (parameters - shape.vocab * shape.width) + 12 * shape.layers * shape.width * shape.seq_len
        for name, timed in (("forklab", _time_forklab), ("hf_trainer", _time_trainer)):
            times, first_loss = timed(folder, rows, device, micro_batch)
            step_seconds = statistics.median(b - a for a, b in pairwise(times[_WARM_STEPS - 1 :]))
            speed = shape.batch_size * shape.seq_len / step_seconds
            utilisation = speed * flops / (peak_tflops * 1e12)
            result[name] = {"tokens_per_second": speed, "utilisation": utilisation, "first_loss": first_loss}
            gc.collect()
            if device == "cuda":
                result[name]["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
    ours, theirs = result["forklab"]["first_loss"], result["hf_trainer"]["first_loss"]
    result["passed"] &= math.isclose(ours, theirs, rel_tol=0.01)
    return result | {"parameters": parameters}


def _random_model(shape: Shape) -> Any:
    torch.manual_seed(0)
    config = transformers.Olmo2Config(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        intermediate_size=4 * shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        max_position_embeddings=4096,
        pad_token_id=None,
        eos_token_id=0,
    )
    return transformers.Olmo2ForCausalLM(config).eval()


def _errors(device: str) -> dict[str, Any]:
    """Compares packed batches with shared prompts on the device against each example alone on the CPU."""
    rng, plain = np.random.default_rng(0), _random_model(SMALL)
    prompts = [rng.integers(1, SMALL.vocab, size).tolist() for size in (3, 90, 20)]
    groups = [[reply_example(p, rng.integers(1, SMALL.vocab, n).tolist()) for n in (5, 40)] for p in prompts]
    for example in (example for group in groups for example in group):
        logits = plain(torch.tensor(example.inputs)[None]).logits[0, example.positions]
        torch.nn.functional.cross_entropy(logits, torch.tensor(example.labels), reduction="sum").backward()

    def trained(precision: str) -> Scorer:
        scorer = Scorer(_random_model(SMALL), Compute(device, precision))
        loss = (scorer.cross_entropy(groups) - scorer.logprobs(groups).sum()) / 2
        with repeatable_backward():
            loss.backward()
        return scorer

    def error(scorer: Scorer) -> float:
        return float((_gradient(scorer.model) - _gradient(plain)).norm() / _gradient(plain).norm())

    fp32, bf16 = trained("fp32"), trained("bf16")
    expected = [plain.generate(torch.tensor([p]), max_new_tokens=8)[0, len(p) :].tolist() for p in prompts]
    decoded = [reply.tokens for reply in sample(fp32, prompts, Sampling(8, {0}))]
    return {
        "fp32_gradient_error": error(fp32),
        "bf16_gradient_error": error(bf16),
        "repeats": torch.equal(_gradient(bf16.model), _gradient(trained("bf16").model)),
        "decoding_agrees": decoded == expected,
        "packing": bf16.fast.packing,
        "variable_length_attention": bf16.ragged,
    }


def _gradient(model: Any) -> torch.Tensor:
    return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()])


def _now(device: str) -> float:
    if device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def _time_forklab(folder: Path, rows: np.ndarray, device: str, micro_batch: int) -> tuple[list[float], float]:
    def groups(step: int) -> tuple[list[Group], str]:
        return [[document_example(row)] for row in rows[step]], ""

    stage = PretrainStage.model_validate({"kind": "pretrain", "data": "random", "steps": len(rows)})
    learner, times, losses = Learner(folder / "model", stage, Compute(device, "bf16")), [], []
    checkpoints = Checkpoints(folder, Ranks(), False, len(rows))
    for log in train(learner, Likelihood(learner, groups, len(rows)), stage, micro_batch, checkpoints):
        times.append(_now(device))
        losses += [entry["loss"] for entry in log[:1]]
    return times[1:], losses[0]


def _time_trainer(folder: Path, rows: np.ndarray, device: str, micro_batch: int) -> tuple[list[float], float]:
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(_now(device))

    # The Trainer gets half of forklab's micro-batch, because it holds all logits in memory.
    per_pass = min(rows.shape[1], max(1, micro_batch // rows.shape[2] // 2))
    per_pass = 1 << (per_pass.bit_length() - 1)
    arguments = transformers.TrainingArguments(
        output_dir=str(folder / "trainer"),
        per_device_train_batch_size=per_pass,
        gradient_accumulation_steps=rows.shape[1] // per_pass,
        max_steps=len(rows),
        train_sampling_strategy="sequential",
        bf16=True,
        use_cpu=device == "cpu",
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    # The Trainer reads the same tokens as forklab, but has no label for the last token of each row.
    data = [{"input_ids": row[:-1], "labels": row[:-1]} for row in rows.reshape(-1, rows.shape[2])]
    model = load_model(folder / "model")
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return times, trainer.state.log_history[0]["loss"]
