"""TRL, transformers' Trainer and `generate`, each tuned as a careful user would.

A peer's name is its program and its options, such as `trl+liger`.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from forklab.gpu_check.workload import BETA, GROUP_SIZE, LR, TimedRow, TimedWork, Turns, reward
from forklab.model.device import Compute, fit_batch
from forklab.model.load import load_model
from forklab.model.precision import HUGE_SCORE, largest_attention_score
from forklab.model.scorer import Scorer
from forklab.text.tokenizer import load_renderer


def run_peer(name: str, work: TimedWork, compute: Compute, turns: Turns, scratch: Path) -> None:
    program, *options = name.split("+")
    if program == "generate":
        _generate(work, compute, turns, "compile" in options)
        return
    trainer = _trl(work, compute, scratch, options) if program == "trl" else _trainer(work, compute, scratch)

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turns.begin()

        def on_log(self, _args: Any, state: Any, _control: Any, logs: dict[str, float], **_: Any) -> None:
            rows = work.steps[state.global_step - 1]
            tokens: float = sum(row.tokens for row in rows)
            if work.task == "grpo":
                reply = logs["completions/mean_length"]
                tokens = GROUP_SIZE * sum(len(row.prompt) + reply - 1 for row in rows)
            turns.end(tokens, loss=logs["loss"], grad_norm=logs["grad_norm"])

    trainer.add_callback(Clock())
    trainer.train()


def peer_model(model: str | Path, compute: Compute, training: bool = True) -> Any:
    loaded = load_model(model).to(compute.device)
    if (compute.device, compute.precision) == ("cpu", "bf16"):
        loaded.set_attn_implementation("eager")  # sdpa does not use a CPU's bf16 instructions.
    elif training and compute.precision == "fp32" and _has_huge_scores(model, compute):
        loaded.set_attn_implementation("eager")  # sdpa's gradient is wrong for such a model.
    return loaded


def _has_huge_scores(model: str | Path, compute: Compute) -> bool:
    return largest_attention_score(Scorer(load_model(model), compute)) > HUGE_SCORE


def tuned(compute: Compute, scratch: Path, steps: int, rows: int, accumulate: int = 1) -> dict[str, Any]:
    return {
        "output_dir": str(scratch),
        "max_steps": steps,
        "per_device_train_batch_size": max(1, rows // accumulate),
        "gradient_accumulation_steps": accumulate,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": compute.precision == "bf16",
        "use_cpu": compute.device == "cpu",
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def least_padded(lengths: Sequence[int], passes: int, limit: int) -> list[range] | None:
    """Cuts rows, sorted longest first, into `passes` passes with the least padding. None if no cut fits."""

    @cache
    def best(start: int, left: int) -> tuple[float, tuple[range, ...]]:
        if not left or start == len(lengths):
            return (0 if not left and start == len(lengths) else math.inf), ()
        options: list[tuple[float, tuple[range, ...]]] = [(math.inf, ())]
        for end in range(start + 1, min(len(lengths), start + max(1, limit // lengths[start])) + 1):
            tokens, cuts = best(end, left - 1)
            options.append((tokens + (end - start) * lengths[start], (range(start, end), *cuts)))
        return min(options, key=lambda option: option[0])

    return list(best(0, passes)[1]) or None


def _sorted_steps(work: TimedWork) -> list[list[TimedRow]]:
    return [sorted(step, key=lambda row: -row.length) if work.pass_tokens else step for step in work.steps]


def _passes(work: TimedWork) -> list[list[int]] | None:
    """The rows of each pass. A Trainer takes the same number of passes in each step."""
    if not work.pass_tokens:
        return None
    limit = fit_batch(work.pass_tokens)
    steps = [[row.length * len(row.replies) for row in step] for step in _sorted_steps(work)]
    # Passes that are half full on average leave room for cuts that save padding.
    count = min(len(steps[0]), math.ceil(2 * max(map(sum, steps)) / limit))
    while not all(cuts := [least_padded(lengths, count, limit) for lengths in steps]):
        count += 1
    return [[n * len(steps[0]) + row for row in part] for n, step in enumerate(cuts) for part in step or ()]


def _equal_passes(work: TimedWork, rows: int, row_tokens: int) -> int:
    """The fewest equal passes that fit the token limit. With no limit, a step is one pass."""
    limit = fit_batch(work.pass_tokens) if work.pass_tokens else math.inf
    return next((n for n in range(1, rows) if not rows % n and rows // n * row_tokens <= limit), rows)


def _with_passes(trainer: Any, passes: list[list[int]] | None) -> Any:
    if passes:
        trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(
            trainer.train_dataset, batch_sampler=passes, collate_fn=trainer.data_collator
        )
    return trainer


def _labelled(work: TimedWork) -> list[dict[str, list[int]]]:
    rows = (row for step in _sorted_steps(work) for row in step)
    return [
        {"input_ids": r.prompt + r.replies[0], "labels": [-100] * len(r.prompt) + r.replies[0]} for r in rows
    ]


def _trained_model(work: TimedWork, compute: Compute) -> Any:
    model = peer_model(work.model, compute)
    if work.task != "grpo":
        model.config.use_cache = False
        if work.pass_tokens:
            # Causal attention never sees padding on the right, and with no mask sdpa takes the flash kernel.
            model.base_model.register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
            )
    return model


def _trainer(work: TimedWork, compute: Compute, scratch: Path) -> Any:
    steps, passes, collator = len(work.steps), _passes(work), None
    if passes:
        collator = transformers.DataCollatorForSeq2Seq(load_renderer(work.model).tokenizer)
    elif work.task == "sft":
        collator = transformers.DataCollatorWithFlattening()
    settings = tuned(compute, scratch, steps, len(work.steps[0]), len(passes) // steps if passes else 1)
    model, arguments = _trained_model(work, compute), transformers.TrainingArguments(**settings)
    return _with_passes(transformers.Trainer(model, arguments, collator, _labelled(work)), passes)


def _trl(work: TimedWork, compute: Compute, scratch: Path, options: list[str]) -> Any:
    import trl
    from datasets import Dataset

    tokenizer, steps, size = load_renderer(work.model).tokenizer, len(work.steps), len(work.steps[0])
    rows = [row for step in _sorted_steps(work) for row in step]
    given = {"model": _trained_model(work, compute), "processing_class": tokenizer}
    passes = None if work.task == "grpo" else _passes(work)

    def settings(size: int, accumulate: int) -> dict[str, Any]:
        return tuned(compute, scratch, steps, size, accumulate) | {"use_liger_kernel": "liger" in options}

    if work.task == "dpo":

        class Tokenised(trl.DPOTrainer):
            def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
                return dataset

            def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
                # TRL weighs all passes alike, although they hold unequal numbers of pairs.
                weight = len(inputs["input_ids"]) / 2 * accumulate / size
                return weight * super().compute_loss(model, inputs, *args, **kwargs)

        # On a CPU, a pair at a time pads least.
        accumulate = len(passes) // steps if passes else size if compute.device == "cpu" else 1
        data = [
            {"prompt_ids": r.prompt, "chosen_ids": r.replies[0], "rejected_ids": r.replies[1]} for r in rows
        ]
        trainer = Tokenised(
            ref_model=_trained_model(work, compute),
            args=trl.DPOConfig(beta=BETA, max_length=None, **settings(size, accumulate)),
            train_dataset=Dataset.from_list(data),
            **given,
        )
    elif work.task == "grpo":
        tokenizer.padding_side = "left"
        accumulate = _equal_passes(work, size * GROUP_SIZE, max(row.length for row in rows) + work.new_tokens)
        arguments = trl.GRPOConfig(
            beta=BETA,
            num_generations=GROUP_SIZE,
            max_completion_length=work.new_tokens,
            shuffle_dataset=False,
            model_init_kwargs={"dtype": torch.float32},
            **settings(size * GROUP_SIZE, accumulate) | {"train_sampling_strategy": "random"},
        )
        trainer = trl.GRPOTrainer(
            reward_funcs=lambda completions, **_: [reward(text) for text in completions],
            args=arguments,
            train_dataset=Dataset.from_list([{"prompt": row.text} for row in rows]),
            **given,
        )
    else:
        config = trl.SFTConfig(
            padding_free=work.task == "sft" and not passes,
            max_length=None,
            **settings(size, len(passes) // steps if passes else 1),
        )
        trainer = trl.SFTTrainer(args=config, train_dataset=Dataset.from_list(_labelled(work)), **given)
    _speed_up(given["model"], getattr(trainer, "ref_model", None), options)
    return _with_passes(trainer, passes)


def _speed_up(policy: Any, reference: Any, options: list[str]) -> None:
    if reference is not None and "liger" in options:
        from transformers.integrations.liger import apply_liger_kernel

        # The Trainer patches the policy alone. TRL has a fused head of its own, which must stay.
        apply_liger_kernel(reference, {"fused_linear_cross_entropy": False})
    if "compile" in options:
        # Each block is compiled alone: blocks share one compilation, and TRL's head would break a graph.
        for model in (policy, reference):
            for block in model.base_model.layers if model is not None else ():
                compiled = torch.compile(block.forward, dynamic=True)
                block.forward = partial(_compiled_unless_decoding, compiled, block.forward)


def _compiled_unless_decoding(
    compiled: Callable[..., Any], plain: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return (plain if kwargs.get("use_cache") else compiled)(*args, **kwargs)


def _generate(work: TimedWork, compute: Compute, turns: Turns, compiled: bool) -> None:
    model, renderer = peer_model(work.model, compute, training=False), load_renderer(work.model)
    model.to(torch.bfloat16 if compute.precision == "bf16" else torch.float32)
    stop_ids = set(work.stop_ids or renderer.stop_ids)
    model.generation_config = transformers.GenerationConfig(
        **({"do_sample": True, "top_k": 0} if work.stop_ids else {}),
        max_new_tokens=work.new_tokens,
        eos_token_id=sorted(stop_ids),
        pad_token_id=renderer.tokenizer.pad_token_id,
        # With a static cache, `generate` compiles its step into a CUDA graph.
        cache_implementation="static" if compiled else None,
    )
    longest = max(row.length for rows in work.steps for row in rows)
    padding = {"padding": "max_length", "max_length": longest} if compiled else {}
    turns.begin()
    for rows in work.steps:
        prompts = {"input_ids": [row.prompt for row in rows]}
        inputs = renderer.tokenizer.pad(prompts, padding_side="left", return_tensors="pt", **padding)
        replies = model.generate(**inputs.to(compute.device))[:, inputs["input_ids"].shape[1] :].tolist()
        ends = [next((n + 1 for n, token in enumerate(r) if token in stop_ids), len(r)) for r in replies]
        turns.end(sum(ends), replies=[reply[:end] for reply, end in zip(replies, ends, strict=True)])
