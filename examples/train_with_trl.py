"""SFT with TRL as a `command` stage: reads one checkpoint folder and writes another."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--data", type=Path, required=True, help="JSON lines with a prompt and a completion")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()

    # Prompt and completion apart, since on `messages` TRL would train on the prompt too.
    chats = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in map(json.loads, args.data.read_text(encoding="utf-8").splitlines())
    ]
    with tempfile.TemporaryDirectory() as scratch:
        trainer = SFTTrainer(
            model=AutoModelForCausalLM.from_pretrained(args.input, dtype=torch.float32),
            processing_class=AutoTokenizer.from_pretrained(args.input),
            train_dataset=Dataset.from_list(chats),
            args=SFTConfig(
                output_dir=scratch,
                max_steps=args.steps,
                learning_rate=args.lr,
                # The study's seed orders the data, which is what pairs the arms.
                seed=args.seed,
                data_seed=args.seed,
                bf16=False,
                save_strategy="no",
                report_to="none",
            ),
        )
        trainer.train()
        trainer.model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
