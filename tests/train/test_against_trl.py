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
from forklab.train.objectives.kto import Kto, KtoStage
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


def moved(model, seed=1):
    """Away from the reference, where a wrong sign or anchor would not show."""
    with torch.no_grad():
        for weight, other in zip(model.parameters(), tiny_model(seed=seed).parameters(), strict=True):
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
    trainer.model.train()
    theirs = trainer.compute_loss(trainer.model, inputs)
    theirs.backward()
    for micro_batch_tokens in (1, 4096):  # One unit in each pass, and all in one.
        learner.policy.model.zero_grad()
        ours = accumulate(learner, objective, batch, micro_batch_tokens)["loss"]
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


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_type": "ipo"}, {"loss_type": ["ipo"]}),
        ({"loss_type": "sigmoid_norm"}, {"loss_type": ["sigmoid_norm"]}),
        ({"length_normalised": True}, {"loss_type": ["sigmoid_norm"]}),
        ({"sft_weight": 0.7}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.7]}),
    ],
)
def test_dpo(parent, tmp_path, ours, theirs):
    trainer = trl.DPOTrainer(
        model=moved(tiny_model()),
        ref_model=tiny_model(),
        args=trl.DPOConfig(beta=0.3, **theirs, **options(tmp_path)),
        train_dataset=Dataset.from_list(
            [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in ROWS]
        ),
        processing_class=tiny_renderer().tokenizer,
    )
    stage = DpoStage(kind="dpo", data="rows", steps=1, beta=0.3, **ours)
    learner = learner_for(parent, stage)
    pairs = [[example(prompt, chosen), example(prompt, rejected)] for prompt, chosen, rejected in ROWS]
    objective = Dpo(learner, lambda _: (pairs, ""), 1, stage)
    compare(
        learner, objective, objective.batch(0), trainer, trainer.data_collator(list(trainer.train_dataset))
    )


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("sft_weight", [0, 0.7])
def test_simpo(parent, tmp_path, sft_weight):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    settings = {"loss_type": "simpo", "beta": 2, "simpo_gamma": 1.2}
    trainer = CPOTrainer(
        model=moved(tiny_model()),
        args=CPOConfig(cpo_alpha=sft_weight, remove_unused_columns=False, **settings, **options(tmp_path)),
        train_dataset=Dataset.from_list(
            [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in ROWS]
        ),
        processing_class=tiny_renderer().tokenizer,
    )
    stage = DpoStage(kind="dpo", data="rows", steps=1, sft_weight=sft_weight, **settings)
    learner = learner_for(parent, stage)
    pairs = [[example(prompt, chosen), example(prompt, rejected)] for prompt, chosen, rejected in ROWS]
    objective = Dpo(learner, lambda _: (pairs, ""), 1, stage)
    compare(
        learner, objective, objective.batch(0), trainer, trainer.data_collator(list(trainer.train_dataset))
    )
    assert "reference" not in vars(learner)


@pytest.mark.parametrize("policy_is_moved", [False, True])
def test_kto(parent, tmp_path, policy_is_moved):
    """The estimate of the KL is positive one way round, and clamped to 0 the other."""
    rows = [(*ROWS[0][:2], True), (ROWS[1][0], ROWS[1][2], False), ("Sky", ROWS[0][2], False)]
    settings = {"beta": 0.3, "desirable_weight": 1.7, "undesirable_weight": 0.8}
    models = [moved(tiny_model()), tiny_model()]
    trainer = trl.KTOTrainer(
        *(models if policy_is_moved else models[::-1]),
        args=trl.KTOConfig(per_device_train_batch_size=3, **settings, **options(tmp_path)),
        train_dataset=Dataset.from_list(
            [dict(zip(("prompt", "completion", "label"), row, strict=True)) for row in rows]
        ),
        processing_class=tiny_renderer().tokenizer,
    )
    stage = KtoStage(kind="kto", data="rows", steps=1, **settings)
    learner = Learner(parent, stage, Compute())
    moved((learner.policy if policy_is_moved else learner.reference).model)
    # TRL shuffles its rows, and their order says which replies are exchanged.
    replies = [
        (reply_example(row["prompt_ids"], row["completion_ids"]), row["label"])
        for row in trainer.train_dataset
    ]
    objective = Kto(learner, lambda _: (replies, ""), 1, stage)
    batch = objective.batch(0)
    compare(learner, objective, batch, trainer, trainer.data_collator(list(trainer.train_dataset)))
    assert batch.averages["kl"] == pytest.approx(trainer._metrics["train"]["kl"], rel=1e-4)
    assert (batch.averages["kl"][0] > 0) == policy_is_moved


SEQUENCE, NARROW = {"importance_sampling_level": "sequence"}, {"epsilon_high": 0.05}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"variant": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        (NARROW, NARROW),
        (SEQUENCE | NARROW | {"clip": 0.02}, SEQUENCE | NARROW | {"epsilon": 0.02}),
        ({"variant": "gspo", "clip": 0.02}, SEQUENCE | {"loss_type": "grpo", "epsilon": 0.02}),
        (NARROW | {"variant": "rloo"}, NARROW),
    ],
)
def test_grpo_with_clipping_and_an_anchor(parent, tmp_path, ours, theirs):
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
    rloo = ours.get("variant") == "rloo"
    trainer_class, config = (trl.RLOOTrainer, trl.RLOOConfig) if rloo else (trl.GRPOTrainer, trl.GRPOConfig)
    trainer = trainer_class(
        model=str(parent),
        reward_funcs=lambda **_: rewards.ravel().tolist(),
        args=config(beta=0.2, temperature=0.6, **settings, **theirs, **options(tmp_path)),
        train_dataset=Dataset.from_list([{"prompt": row[0]} for row in ROWS]),
        processing_class=tokenizer,
    )
    # Replies of several lengths, and a sampling policy that has left the reference, tell the variants apart.
    trainer.ref_model.load_state_dict(moved(tiny_model(), seed=2).state_dict())
    generate = trainer._generate_single_turn

    def uneven(*arguments, **options):
        output = generate(*arguments, **options)
        for row, reply in enumerate(output[0] if isinstance(output, tuple) else output):
            del reply[5 - row % 4 :]
        return output

    trainer._generate_single_turn = uneven
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": row[0]} for row in ROWS for _ in range(3)])

    def real(part, row):
        return inputs[f"{part}_ids"][row][inputs[f"{part}_mask"][row].bool()].tolist()

    groups = [
        [reply_example(real("prompt", r), real("completion", r)) for r in rows]
        for rows in ((0, 1, 2), (3, 4, 5))
    ]
    stage = GrpoStage(kind="grpo", task="gcd", steps=1, beta=0.2, temperature=0.6, max_new_tokens=5, **ours)
    learner = Learner(parent, stage, Compute())
    moved(learner.reference.model, seed=2)
    assert len({len(reply.labels) for group in groups for reply in group}) > 2
    objective = Grpo(learner, None, stage, tiny_renderer(), (), None)
    batch = objective.batch_of(groups, rewards, "")
    objective.loss(batch.units)  # the first update notes the sampling policy
    moved(learner.policy.model)
    assert 0 < objective.loss(batch.units)["clipped"] < batch.weight
    moved(trainer.model)
    compare(learner, objective, batch, trainer, inputs)
