"""The model and batches that every contender in a race is given, and how a contender reports its steps."""

import json
import os
import resource
import sys
import time
from dataclasses import dataclass
from typing import Any, Literal

import torch

LR = 1e-5
BETA = 0.1
GROUP_SIZE = 8

Task = Literal["pretrain", "sft", "dpo", "grpo", "generate"]
# Forward passes per useful token, with a backward pass counted as two.
_PASSES = {"pretrain": 3, "sft": 3, "dpo": 4, "grpo": 5, "generate": 1}


@dataclass(frozen=True)
class TimedRow:
    prompt: list[int]
    replies: tuple[list[int], ...] = ()
    text: str = ""

    @property
    def tokens(self) -> int:
        """The tokens that every trainer must read, counted with no padding and no shared prompt."""
        return sum(len(self.prompt) + len(reply) - 1 for reply in self.replies)

    @property
    def length(self) -> int:
        return len(self.prompt) + max(map(len, self.replies), default=0)


@dataclass(frozen=True)
class TimedWork:
    name: str
    task: Task
    model: str
    precision: str
    steps: list[list[TimedRow]]
    new_tokens: int = 0
    warm_steps: int = 1
    # If set, the peers sort a step's rows by length and pad them into passes of up to this many tokens.
    pass_tokens: int | None = None
    # With random weights the best logits are so close that rounding soon makes greedy replies differ.
    random_weights: bool = False
    # If given, replies are sampled at temperature 1 and end at these tokens, so that their lengths vary.
    stop_ids: tuple[int, ...] = ()

    def flops_per_token(self) -> float:
        """The embedding is looked up and not multiplied, and attention counts as in the PaLM paper."""
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.from_pretrained(self.model)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        looked_up = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.numel()
        rows = [row for step in self.steps for row in step]
        lengths = [len(row.prompt) + len(reply) for row in rows for reply in row.replies]
        lengths = lengths or [
            len(row.prompt) + self.new_tokens // (2 if self.stop_ids else 1) for row in rows
        ]
        context = sum(length**2 for length in lengths) / sum(lengths)
        attention = 4 * config.num_hidden_layers * config.hidden_size * context
        return _PASSES[self.task] * (2 * (model.num_parameters() - looked_up) + attention)


def reward(completion: str) -> float:
    """The reply's length. It varies within nearly every group, so GRPO skips no group."""
    return float(len(completion))


class Turns:
    """Takes one step for each line on standard input, and prints the step's time.

    Steps are timed in CPU seconds on a CPU, and by the clock on any other device.
    """

    def __init__(self, device: str, not_taken: dict[str, str]) -> None:
        self._device, self._not_taken, self._began = device, not_taken, 0.0
        # Whatever a library prints must not end up among the answers.
        self._answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def begin(self) -> None:
        if not sys.stdin.readline():
            raise SystemExit
        self._began = self._now()

    def end(self, tokens: float, **evidence: Any) -> None:
        """`evidence` shows what the step computed: its loss and gradient norm, or its replies."""
        seconds = self._now() - self._began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.cuda.max_memory_allocated() if self._device == "cuda" else peak
        answer = {"seconds": seconds, "tokens": tokens, "peak": peak, "not_taken": self._not_taken}
        print(json.dumps(answer | evidence), file=self._answers, flush=True)
        self.begin()

    def _now(self) -> float:
        if self._device == "cpu":
            return time.process_time()
        torch.accelerator.synchronize()
        return time.perf_counter()
