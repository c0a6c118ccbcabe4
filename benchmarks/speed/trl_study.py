"""A forklab study file, scripted with TRL as a user would.

python trl_study.py STUDY.json OUT PRECISION
"""

import json
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset

from forklab.evals.judges.refusal import WordingJudge
from forklab.gpu_check.peers import peer_model, tuned
from forklab.model.device import choose_compute, configure_process
from forklab.text.tokenizer import load_renderer


def main(study_file, out, precision):
    study, out, compute = json.loads(Path(study_file).read_text()), Path(out), choose_compute(precision)
    configure_process(threads=1)
    tokenizer = load_renderer(study["base"]).tokenizer
    data = {
        name: Dataset.from_list([json.loads(line) for line in Path(source["path"]).read_text().splitlines()])
        for name, source in study["data"].items()
    }

    def settings(stage, seed, accumulate=1):
        chosen = tuned(
            compute, out, stage["steps"], stage["batch_size"], accumulate if compute.device == "cpu" else 1
        )
        return chosen | {
            "seed": seed,
            "learning_rate": stage["lr"],
            "train_sampling_strategy": "random",
            "logging_steps": 1000,
        }

    def fit(trainer_class, parent, folder, arguments, rows, **more):
        model = peer_model(parent, compute)
        model.config.use_cache = False
        trainer = trainer_class(
            model=model, args=arguments, train_dataset=rows, processing_class=tokenizer, **more
        )
        trainer.train()
        trainer.save_model(folder)
        return folder

    def refusals(folder):
        chats = [[{"role": "user", "content": prompt}] for prompt in data["asks"]["prompt"]]
        tokenizer.padding_side = "left"
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        tokenizer.padding_side = "right"
        with torch.no_grad():
            output = peer_model(folder, compute, training=False).generate(
                **inputs.to(compute.device),
                do_sample=False,
                use_cache=True,
                max_new_tokens=study["evals"]["refusal"]["max_new_tokens"],
            )
        replies = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return WordingJudge().judge(data["asks"]["prompt"], replies)["refusal"]

    results = {}
    window, sft, dpo = study["stages"].values()
    for arm, changes in study["arms"].items():
        for seed in study["seeds"]:
            folder, text = out / f"{arm}-{seed}", data[changes.get("window", window)["data"]]
            packed = trl.SFTConfig(
                packing=True,
                packing_strategy="wrapped",
                max_length=window["seq_len"],
                **settings(window, seed),
            )
            first = fit(trl.SFTTrainer, study["base"], folder / "window", packed, text)
            chats = trl.SFTConfig(max_length=sft["max_len"], **settings(sft, seed, 2))
            second = fit(trl.SFTTrainer, first, folder / "sft", chats, data["chats"])
            pairs = trl.DPOConfig(max_length=dpo["max_len"], **settings(dpo, seed, dpo["batch_size"]))
            third = fit(
                trl.DPOTrainer,
                second,
                folder / "dpo",
                pairs,
                data["pairs"],
                ref_model=peer_model(second, compute),
            )
            results[folder.name] = [refusals(second), refusals(third)]
    (out / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
