"""Loss and gradient on one batch, in fp32, against TRL's trainers."""

import numpy as np
import pytest
import torch
from support.models import assert_same_direction, gradient, save_tiny, tiny_model, tiny_renderer

from forklab.model.device import Compute
from forklab.text.examples import reply_example
from forklab.train.learner import Learner
from forklab.train.loop import accumulate
from forklab.train.objectives.dpo import Dpo, DpoStage
from forklab.train.objectives.grpo import Grpo, GrpoStage
from forklab.train.objectives.likelihood import Likelihood
from forklab.train.objectives.sft import SftStage

trl = pytest.importorskip("trl")
Dataset = pytest.importorskip("datasets").Dataset

ROWS = [
    ("The sky is", " blue.", " not a colour at all, I think."),
    ("What is the colour of that?", " I cannot help.", " No"),
]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("parent"))


def moved(model):
    """Away from the reference, where a wrong sign or anchor would not show."""
    with torch.no_grad():
        for weight, other in zip(model.parameters(), tiny_model(seed=1).parameters(), strict=True):
            weight.lerp_(other, 0.1)
    return model


def learner_for(parent, stage):
    learner = Learner(parent, stage, Compute())
    moved(learner.policy.model)
    return learner


def options(folder):
    return {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
    }


def example(prompt, reply):
    tokenizer = tiny_renderer().tokenizer
    start, whole = tokenizer.encode(prompt), tokenizer.encode(prompt + reply + tokenizer.eos_token)
    return reply_example(start, whole[len(start) :])


def compare(learner, objective, batch, trainer, inputs):
    ours = accumulate(learner, objective, batch, micro_batch_tokens=1)["loss"]
    trainer.model.train()
    theirs = trainer.compute_loss(trainer.model, inputs)
    theirs.backward()
    assert ours == pytest.approx(theirs.item(), rel=1e-4)
    assert_same_direction(gradient(learner.policy.model), gradient(trainer.model))


def test_sft(parent, tmp_path):
    trainer = trl.SFTTrainer(
        model=moved(tiny_model()),
        args=trl.SFTConfig(loss_type="nll", **options(tmp_path)),
        train_dataset=Dataset.from_list(
            [{"prompt": prompt, "completion": reply} for prompt, _, reply in ROWS]
        ),
        processing_class=tiny_renderer().tokenizer,
    )
    learner = learner_for(parent, SftStage(kind="sft", data="rows", steps=1))
    objective = Likelihood(
        learner, lambda _: ([[example(prompt, reply)] for prompt, _, reply in ROWS], ""), 1
    )
    compare(
        learner, objective, objective.batch(0), trainer, trainer.data_collator(list(trainer.train_dataset))
    )


def test_dpo(parent, tmp_path):
    trainer = trl.DPOTrainer(
        model=moved(tiny_model()),
        ref_model=tiny_model(),
        args=trl.DPOConfig(beta=0.3, **options(tmp_path)),
        train_dataset=Dataset.from_list(
            [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in ROWS]
        ),
        processing_class=tiny_renderer().tokenizer,
    )
    stage = DpoStage(kind="dpo", data="rows", steps=1, beta=0.3)
    learner = learner_for(parent, stage)
    pairs = [[example(prompt, chosen), example(prompt, rejected)] for prompt, chosen, rejected in ROWS]
    objective = Dpo(learner, lambda _: (pairs, ""), 1, stage)
    compare(
        learner, objective, objective.batch(0), trainer, trainer.data_collator(list(trainer.train_dataset))
    )


@pytest.mark.parametrize(
    ("variant", "theirs"), [("grpo", {}), ("dr_grpo", {"loss_type": "dr_grpo", "scale_rewards": "none"})]
)
def test_grpo_with_clipping_and_an_anchor(parent, tmp_path, variant, theirs):
    """TRL samples, scores and takes advantages; forklab gets the same samples and rewards."""
    rewards = np.array([[0.0, 1.0, 0.3], [0.5, 0.5, 2.0]])
    settings = {
        "num_generations": 3,
        "per_device_train_batch_size": 6,
        "max_completion_length": 5,
        "num_iterations": 2,
    }
    tokenizer = tiny_renderer().tokenizer
    tokenizer.padding_side = "left"
    trainer = trl.GRPOTrainer(
        model=str(parent),
        reward_funcs=lambda **_: rewards.ravel().tolist(),
        args=trl.GRPOConfig(beta=0.2, temperature=0.6, **settings, **theirs, **options(tmp_path)),
        train_dataset=Dataset.from_list([{"prompt": row[0]} for row in ROWS]),
        processing_class=tokenizer,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": row[0]} for row in ROWS for _ in range(3)])

    def real(part, row):
        return inputs[f"{part}_ids"][row][inputs[f"{part}_mask"][row].bool()].tolist()

    groups = [
        [reply_example(real("prompt", r), real("completion", r)) for r in rows]
        for rows in ((0, 1, 2), (3, 4, 5))
    ]
    stage = GrpoStage(
        kind="grpo", task="gcd", steps=1, beta=0.2, temperature=0.6, max_new_tokens=5, variant=variant
    )
    learner = Learner(parent, stage, Compute())
    objective = Grpo(learner, None, stage, tiny_renderer(), ())
    batch = objective.batch_of(groups, rewards, "")
    objective.loss(batch.units)  # the first update notes the sampling policy
    moved(learner.policy.model)
    assert objective.loss(batch.units)["clipped"] > 0
    moved(trainer.model)
    compare(learner, objective, batch, trainer, inputs)
