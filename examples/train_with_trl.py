"""SFT with TRL as a `command` stage: reads one checkpoint folder and writes another."""

import argparse
import json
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
    parser.add_argument("--save-every", type=int, default=500, help="steps between checkpoints")
    args = parser.parse_args()

    # Prompt and completion apart, since on `messages` TRL would train on the prompt too.
    chats = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in map(json.loads, args.data.read_text(encoding="utf-8").splitlines())
    ]
    trainer = SFTTrainer(
        model=AutoModelForCausalLM.from_pretrained(args.input, dtype=torch.float32),
        processing_class=AutoTokenizer.from_pretrained(args.input),
        train_dataset=Dataset.from_list(chats),
        args=SFTConfig(
            # forklab takes snapshots from its `checkpoint-N` folders, and the curve from their state.
            output_dir=args.output,
            save_steps=args.save_every,
            save_only_model=True,
            logging_steps=1,
            max_steps=args.steps,
            learning_rate=args.lr,
            # The study's seed orders the data, which is what pairs the arms.
            seed=args.seed,
            data_seed=args.seed,
            bf16=False,
            report_to="none",
        ),
    )
    trainer.train()
    trainer.model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
