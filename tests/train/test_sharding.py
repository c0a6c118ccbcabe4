"""FSDP2 on two ranks, against one process. This file is also the program that each rank runs."""

import math
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.models import (
    assert_same_direction,
    random_groups,
    save_chat_base,
    save_multimodal,
    save_tiny,
    tiny_renderer,
)

from forklab.model import compiled
from forklab.model.device import Compute
from forklab.text.tokenizer import load_renderer
from forklab.train.learner import Learner
from forklab.train.loop import accumulate, new_optimiser
from forklab.train.objectives.dpo import Dpo, DpoStage
from forklab.train.ranks import Ranks, join_ranks

MODELS = {
    "llama": {"tied": True, "intermediate_size": 33},  # This does not split evenly.
    "gpt_neox": {},
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2},
}
CASES = {
    "plain": ("llama", "fp32", {}),
    "experts": ("olmoe", "fp32", {"activation_checkpointing": True}),
    "adapters": ("llama", "fp32", {"lora": {"rank": 2}}),
    "adapters and a stop token": ("chat", "fp32", {"lora": {"rank": 2}}),
    "vision tower": ("gemma3", "fp32", {}),
    "head": ("llama", "fp32", {"train": "head"}),
    "bf16": ("llama", "bf16", {}),
    "bf16 with LayerNorm": ("gpt_neox", "bf16", {"activation_checkpointing": True}),
    "bf16 with experts": ("olmoe", "bf16", {}),
}
COMPILED = {"compiled": ("llama", "fp32", {"compile": True})}


def pairs(step):
    """At first the second rank has no pair, and then it has fewer than the first."""
    return random_groups(step, [(9, [7, 12])] * (1, 3)[step]), ""


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def held(model):
    blocks = model.get_decoder().layers
    return sum((w.to_local() if hasattr(w, "to_local") else w).numel() for w in blocks.parameters())


def two_steps(folder, name, ranks):
    family, precision, settings = (CASES | COMPILED)[name]
    stage = DpoStage(kind="dpo", data="pairs", steps=2, adam_eps=1.0, **{"compile": False} | settings)
    sharded, seen = ranks.world_size > 1, {"gradients": [], "losses": []}
    chats = load_renderer(folder / family)
    learner = Learner(
        folder / family, stage, Compute("cpu", precision), ranks=ranks, sharded=sharded, chats=chats
    )
    objective, optimiser = Dpo(learner, pairs, 2, stage), new_optimiser(learner, stage)
    learner.compile_for(objective, 32)
    traced = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    learner.policy.blocks[0].register_forward_pre_hook(
        lambda block, inputs: seen.update(types=(next(block.parameters()).dtype, inputs[0].dtype))
    )
    for step in range(2):
        seen["losses"].append(accumulate(learner, objective, objective.batch(step), 32)["loss"])
        seen["gradients"].append(torch.cat([whole(w.grad).flatten() for w in learner.weights().values()]))
        optimiser.step(0.1, optimiser.gradient_norm())
    learner.save(tiny_renderer(), folder / f"{name}-{ranks.world_size}")
    return seen | {
        "held": [held(learner.policy.model), held(learner.reference.model)],
        "copy": sum(w.numel() for w in learner._whole.model.parameters()) if sharded else None,
        "compiled": learner.compiled and traced == torch._dynamo.utils.counters["stats"]["unique_graphs"],
    }


def on_two_ranks(folder, names):
    for family, config in MODELS.items():
        save_tiny(folder / family, family, **config)
    save_chat_base(folder / "chat", tied=True)
    save_multimodal(folder / "gemma3", "gemma3")
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    environment = os.environ | group | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    words = [sys.executable, __file__, folder, *names]
    processes = [subprocess.Popen(words, env=environment | {"RANK": str(rank)}) for rank in range(2)]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    return folder, on_two_ranks(folder, CASES)


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_hold_half_each_and_give_the_gradient_of_one(sharded, name):
    folder, (first, second) = sharded[0], (seen[name] for seen in sharded[1])
    alone, bf16 = two_steps(folder, name, Ranks()), "bf16" in name
    assert first["losses"][0] == pytest.approx(math.log(2), abs=1e-7)
    # bf16 has 8 bits, and the norms' weights are rounded to it only when they are sharded.
    for ours, theirs in zip(first["gradients"], alone["gradients"], strict=True):
        assert_same_direction(ours, theirs, 0.03 if bf16 else 1e-4)
    assert first["types"] == (torch.bfloat16 if bf16 else torch.float32, torch.float32)
    for one, other, both in zip(first["held"], second["held"], alone["held"], strict=True):
        assert one + other == both and one <= 0.6 * both
    assert first["copy"] == second["copy"] == 0
    saved = [load_file(folder / f"{name}-{count}" / "model.safetensors") for count in (2, 1)]
    torch.testing.assert_close(*saved, rtol=0, atol=1e-3 if bf16 else 1e-6)


@pytest.mark.slow
def test_a_sharded_reference_runs_the_compiled_code_of_its_policy(tmp_path):
    seen = on_two_ranks(tmp_path, COMPILED)[0]["compiled"]
    assert seen["compiled"] and seen["losses"][0] == pytest.approx(math.log(2), abs=1e-7)
    for ours, theirs in zip(
        seen["gradients"], two_steps(tmp_path, "plain", Ranks())["gradients"], strict=True
    ):
        assert_same_direction(ours, theirs)


if __name__ == "__main__":
    compiled._compile = partial(torch.compile, dynamic=False, backend="eager")
    place, everyone = Path(sys.argv[1]), join_ranks("cpu")
    torch.save(
        {name: two_steps(place, name, everyone) for name in sys.argv[2:]}, place / f"rank{everyone.rank}.pt"
    )
    torch.distributed.destroy_process_group()
