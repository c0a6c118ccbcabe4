"""One contender on one workload, in a process of its own.

python -m forklab.gpu_check.contender NAME WORKLOAD.json HALVINGS
"""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

import torch
from pydantic import TypeAdapter

from forklab.evals.judges.base import Exchange
from forklab.gpu_check.workload import BETA, GROUP_SIZE, LR, TimedWork, Turns, reward
from forklab.model import shortcuts
from forklab.model.device import Compute, choose_compute, configure_process, set_halvings
from forklab.model.load import load_model
from forklab.model.sample import Sampling, sample
from forklab.model.sampling.series import Series
from forklab.model.scorer import Scorer
from forklab.text.examples import Group, reply_example
from forklab.text.tokenizer import load_renderer
from forklab.train.learner import Learner
from forklab.train.loop import train
from forklab.train.memory import choose_micro_batch
from forklab.train.objective import Objective
from forklab.train.objectives.dpo import DpoStage
from forklab.train.objectives.grpo import Grpo, GrpoStage
from forklab.train.objectives.rewards import RewardedPrompt, reply_by_reply
from forklab.train.objectives.sft import SftStage
from forklab.train.ranks import Ranks
from forklab.train.resume import Checkpoints

# What a contender imports while it waits for its turn.
_IMPORTS = {
    "forklab": ["transformers.modeling_utils", "torch._inductor.compile_fx"],
    "trl": ["transformers.trainer", "trl.trainer.sft_trainer"],
}


def decode(work: TimedWork, compute: Compute, turns: Turns) -> None:
    scorer = Scorer(load_model(work.model), compute)
    stop_ids, temperature = (
        frozenset(work.stop_ids or load_renderer(work.model).stop_ids),
        bool(work.stop_ids),
    )
    # The timed calls stand for a long eval, and on a GPU that is compiled.
    sampling = Sampling(work.new_tokens, stop_ids, float(temperature), series=Series(compile=True))
    turns.begin()
    for rows in work.steps:
        replies = [reply.tokens for reply in sample(scorer, [row.prompt for row in rows], sampling)]
        turns.end(sum(map(len, replies)), replies=replies)


def fit(work: TimedWork, compute: Compute, turns: Turns, scratch: Path) -> None:
    def groups(step: int) -> tuple[list[Group], str]:
        return [[reply_example(row.prompt, reply) for reply in row.replies] for row in work.steps[step]], ""

    def prompts(step: int) -> tuple[list[RewardedPrompt], str]:
        return [RewardedPrompt(row.prompt, Exchange("", "")) for row in work.steps[step]], ""

    steps = len(work.steps)
    # The timed steps stand for a long stage, which a GPU compiles. Of GRPO it compiles only the sampler.
    compiled = compute.device == "cuda" and work.task != "grpo"
    common = {"steps": steps, "lr": LR, "batch_size": len(work.steps[0]), "compile": compiled}
    stage: GrpoStage | DpoStage | SftStage
    if work.task == "grpo":
        sampling = {"group_size": GROUP_SIZE, "max_new_tokens": work.new_tokens}
        stage = GrpoStage.model_validate({"kind": "grpo", "task": "gcd", "beta": BETA} | sampling | common)
    elif work.task == "dpo":
        stage = DpoStage.model_validate({"kind": "dpo", "data": "rows", "beta": BETA} | common)
    else:
        stage = SftStage.model_validate({"kind": "sft", "data": "rows"} | common)
    learner = Learner(Path(work.model), stage, compute)
    objective: Objective = (
        Grpo(
            learner,
            prompts,
            stage,
            load_renderer(work.model),
            (0,),
            reply_by_reply(lambda _, text: reward(text)),
        )
        if isinstance(stage, GrpoStage)
        else stage.objective(learner, groups, steps)
    )
    if isinstance(objective, Grpo):
        objective.series.compile = True
    config, parameters = learner.policy.config, learner.policy.model.num_parameters()
    micro_batch = choose_micro_batch(config, parameters, compute.device, compute.precision, False, compiled)
    for log in train(learner, objective, stage, micro_batch, Checkpoints(scratch, Ranks(), False, steps)):
        if log:
            turns.end(log[-1]["tokens"], loss=log[-1]["loss"], grad_norm=log[-1]["grad_norm"])
        else:
            turns.begin()


def main(name: str, file: str, halvings: str) -> None:
    work = TypeAdapter(TimedWork).validate_json(Path(file).read_bytes())
    for module in _IMPORTS.get(name.partition("+")[0], ()):
        import_module(module)
    if not sys.stdin.readline():  # Until its first line, a contender leaves the device alone.
        return
    compute = choose_compute(work.precision)
    configure_process(threads=1)  # The peers get its allocator setting too, to be fair.
    set_halvings(int(halvings))
    with tempfile.TemporaryDirectory(dir=Path(file).parent) as scratch, shortcuts.collect() as not_taken:
        turns = Turns(compute.device, not_taken)
        if name != "forklab":
            from forklab.gpu_check.peers import run_peer

            torch.use_deterministic_algorithms(False)
            run_peer(name, work, compute, turns, Path(scratch))
        elif work.task == "generate":
            decode(work, compute, turns)
        else:
            fit(work, compute, turns, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
