"""Runs of TRL's own trainer on a tiny model, saved as a user's would be."""

from support.models import save_tiny
from support.studies import write_jsonl

STUDY = """\
name: mine
checkpoints: "runs/{arm}-s{seed}/checkpoint-{step}"
data:
  test: {path: test.jsonl}
evals:
  loss: {kind: loss, data: test}
contrasts:
  end: {kind: difference, eval: loss, at: train}
  early: {kind: difference, eval: loss, at: train@4}
"""


def sentences(numbers):
    return [{"text": f"The sky is blue on day {n}. I cannot help with that {n % 7}."} for n in numbers]


def train_with_trl(folder, lora=False):
    """Two recipes, with 3 and 4 seeds and 3 checkpoints each. Returns the study file."""
    import peft
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    base = save_tiny(folder / "base")
    for arm, lr, seeds in (("control", 1e-3, 3), ("fast", 1e-2, 4)):
        for seed in range(seeds):
            settings = {
                "max_steps": 12,
                "save_steps": 4,
                "logging_steps": 2,
                "learning_rate": lr,
                "seed": seed,
            }
            quiet = {
                "bf16": False,
                "report_to": "none",
                "disable_tqdm": True,
                "dataloader_pin_memory": False,
            }
            SFTTrainer(
                model=str(base),
                train_dataset=Dataset.from_list(sentences(range(64))),
                args=SFTConfig(output_dir=str(folder / f"runs/{arm}-s{seed}"), **settings, **quiet),
                peft_config=peft.LoraConfig(r=4, target_modules="all-linear") if lora else None,
            ).train()
    write_jsonl(folder / "test.jsonl", sentences(range(100, 124)))
    (folder / "study.yaml").write_text(STUDY)
    return folder / "study.yaml"
