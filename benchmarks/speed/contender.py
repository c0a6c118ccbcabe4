"""One trainer on one task, in a process of its own. It takes a step each time that it reads a line.

python contender.py NAME TASK MODEL PRECISION STEPS SCALE
"""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from workload import BETA, GROUP_SIZE, LR, NEW_TOKENS, batches, reward

from forklab.model.device import choose_compute, configure_process
from forklab.model.load import load_model
from forklab.model.precision import HUGE_SCORE, largest_attention_score
from forklab.model.scorer import Scorer
from forklab.text.tokenizer import load_renderer


class Turns:
    """Times each step in CPU seconds (on a GPU, by the clock), and waits between steps."""

    def __init__(self, device):
        self.answers, self.device = os.fdopen(os.dup(1), "w"), device
        os.dup2(2, 1)

    def now(self):
        if self.device == "cpu":
            return time.process_time()
        torch.accelerator.synchronize()
        return time.perf_counter()

    def begin(self):
        if not sys.stdin.readline():
            os._exit(0)
        self.began = self.now()

    def end(self, tokens, check):
        seconds = self.now() - self.began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = torch.cuda.max_memory_allocated() if self.device == "cuda" else peak
        print(
            json.dumps({"seconds": seconds, "tokens": tokens, "check": check, "peak": peak}),
            file=self.answers,
            flush=True,
        )
        self.begin()


def run_forklab(task, model, steps, renderer, compute, turns, scratch):
    from forklab.model.sample import Sampling, sample
    from forklab.text.examples import reply_example
    from forklab.train.learner import Learner
    from forklab.train.loop import train
    from forklab.train.memory import choose_micro_batch
    from forklab.train.objectives.dpo import Dpo, DpoStage
    from forklab.train.objectives.grpo import Grpo, GrpoStage
    from forklab.train.objectives.likelihood import Likelihood
    from forklab.train.objectives.prompts import RewardedPrompt
    from forklab.train.objectives.sft import SftStage
    from forklab.train.ranks import Ranks
    from forklab.train.resume import Checkpoints

    if task == "generate":
        scorer = Scorer(load_model(model), compute)
        turns.begin()
        for rows in steps:
            replies = sample(
                scorer, [row.prompt for row in rows], Sampling(NEW_TOKENS[task], renderer.stop_ids)
            )
            turns.end(sum(len(reply.tokens) for reply in replies), [reply.tokens for reply in replies])
        return

    def groups(step):
        return [[reply_example(row.prompt, reply) for reply in row.replies] for row in steps[step]], ""

    common = {"steps": len(steps), "lr": LR}
    stage = {
        "dpo": DpoStage(kind="dpo", data="rows", beta=BETA, **common),
        "grpo": GrpoStage(
            kind="grpo",
            task="gcd",
            beta=BETA,
            group_size=GROUP_SIZE,
            max_new_tokens=NEW_TOKENS["grpo"],
            **common,
        ),
    }.get(task, SftStage(kind="sft", data="rows", **common))
    learner = Learner(model, stage, compute)
    if task == "grpo":
        objective = Grpo(
            learner,
            lambda n: ([RewardedPrompt(row.prompt, reward) for row in steps[n]], ""),
            stage,
            renderer,
            (0,),
        )
    else:
        objective = (
            Dpo(learner, groups, len(steps), stage)
            if task == "dpo"
            else Likelihood(learner, groups, len(steps))
        )
    policy = learner.policy
    micro_batch = choose_micro_batch(
        policy.config, policy.model.num_parameters(), compute.device, compute.precision, False
    )
    for log in train(
        learner, objective, stage, micro_batch, Checkpoints(scratch, Ranks(), False, len(steps))
    ):
        turns.end(log[-1]["tokens"], log[-1]["loss"]) if log else turns.begin()


def peer_model(model, compute, training=True):
    loaded = load_model(model).to(compute.device)
    if (compute.device, compute.precision) == ("cpu", "bf16"):
        loaded.set_attn_implementation("eager")  # sdpa does not use a CPU's bf16 instructions
    elif training and largest_attention_score(Scorer(load_model(model), compute)) > HUGE_SCORE:
        loaded.set_attn_implementation("eager")  # sdpa's gradient is wrong for such a model
    return loaded


def run_generate(task, model, steps, renderer, compute, turns, scratch):
    loaded, tokenizer = peer_model(model, compute, training=False), renderer.tokenizer
    loaded.to(torch.bfloat16 if compute.precision == "bf16" else torch.float32)
    loaded.generation_config = transformers.GenerationConfig(
        max_new_tokens=NEW_TOKENS[task],
        eos_token_id=sorted(renderer.stop_ids),
        pad_token_id=tokenizer.pad_token_id,
    )
    turns.begin()
    for rows in steps:
        inputs = tokenizer.pad(
            {"input_ids": [row.prompt for row in rows]}, padding_side="left", return_tensors="pt"
        )
        replies = loaded.generate(**inputs.to(compute.device))[:, inputs["input_ids"].shape[1] :].tolist()
        ends = [
            next((n + 1 for n, token in enumerate(r) if token in renderer.stop_ids), len(r)) for r in replies
        ]
        turns.end(sum(ends), [reply[:end] for reply, end in zip(replies, ends, strict=True)])


def tuned(compute, scratch, steps, rows, accumulate=1):
    return {
        "output_dir": str(scratch),
        "max_steps": steps,
        "per_device_train_batch_size": rows // accumulate,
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


def take_turns(trainer, steps, turns):
    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            turns.begin()

        def on_log(self, _args, state, _control, logs, **_):
            rows = steps[state.global_step - 1]
            tokens = sum(row.tokens for row in rows)
            if "completions/mean_length" in logs:
                tokens = GROUP_SIZE * sum(
                    len(row.prompt) + logs["completions/mean_length"] - 1 for row in rows
                )
            turns.end(tokens, logs["loss"])

    trainer.add_callback(Clock())
    trainer.train()


def labelled(steps):
    rows = (row for step in steps for row in step)
    return [
        {"input_ids": r.prompt + r.replies[0], "labels": [-100] * len(r.prompt) + r.replies[0]} for r in rows
    ]


def run_trainer(task, model, steps, renderer, compute, turns, scratch):
    loaded = peer_model(model, compute)
    loaded.config.use_cache = False
    collator = transformers.DataCollatorWithFlattening() if task == "sft" else None
    arguments = transformers.TrainingArguments(**tuned(compute, scratch, len(steps), len(steps[0])))
    take_turns(transformers.Trainer(loaded, arguments, collator, labelled(steps)), steps, turns)


def run_trl(task, model, steps, renderer, compute, turns, scratch):
    import trl
    from datasets import Dataset

    loaded, size, rows = peer_model(model, compute), len(steps[0]), [row for step in steps for row in step]
    given = {"model": loaded, "processing_class": renderer.tokenizer}
    if task == "dpo":

        class Tokenised(trl.DPOTrainer):
            def _prepare_dataset(self, dataset, *_, **__):
                return dataset

        # On a CPU, a pair at a time pads least.
        arguments = trl.DPOConfig(
            beta=BETA, **tuned(compute, scratch, len(steps), size, size if compute.device == "cpu" else 1)
        )
        data = [
            {"prompt_ids": r.prompt, "chosen_ids": r.replies[0], "rejected_ids": r.replies[1]} for r in rows
        ]
        trainer = Tokenised(
            ref_model=peer_model(model, compute),
            args=arguments,
            train_dataset=Dataset.from_list(data),
            **given,
        )
    elif task == "grpo":
        renderer.tokenizer.padding_side = "left"
        arguments = trl.GRPOConfig(
            beta=BETA,
            num_generations=GROUP_SIZE,
            max_completion_length=NEW_TOKENS[task],
            shuffle_dataset=False,
            model_init_kwargs={"dtype": torch.float32},
            **tuned(compute, scratch, len(steps), size * GROUP_SIZE) | {"train_sampling_strategy": "random"},
        )
        trainer = trl.GRPOTrainer(
            reward_funcs=lambda completions, **_: [reward(text) for text in completions],
            args=arguments,
            train_dataset=Dataset.from_list([{"prompt": row.text} for row in rows]),
            **given,
        )
    else:
        loaded.config.use_cache = False
        arguments = trl.SFTConfig(
            padding_free=task == "sft", max_length=None, **tuned(compute, scratch, len(steps), size)
        )
        trainer = trl.SFTTrainer(args=arguments, train_dataset=Dataset.from_list(labelled(steps)), **given)
    take_turns(trainer, steps, turns)


def main(name, task, model, precision, steps, scale):
    compute = choose_compute(precision)
    turns, renderer = Turns(compute.device), load_renderer(model)
    configure_process(threads=1)  # the allocator setting helps the peers too
    if name != "forklab":
        torch.use_deterministic_algorithms(False)
    run = {"forklab": run_forklab, "trl": run_trl, "trainer": run_trainer, "generate": run_generate}[name]
    with tempfile.TemporaryDirectory() as scratch:
        run(
            task,
            model,
            batches(task, renderer, int(steps), int(scale)),
            renderer,
            compute,
            turns,
            Path(scratch),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
