name: smollm2
description: >-
  SmolLM2-135M through a very short window, SFT and DPO, with two arms and one seed. It tries the engine on a
  larger model in minutes, and can give no verdict.
base: {model: HuggingFaceTB/SmolLM2-135M, tokens_seen: 2T}

# Several of these files are licensed for non-commercial use only.
data:
  web:
    url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/c4_demo.jsonl
    sha256: f51528081ef22279f2840c02c4cd7cdfc372138be0817c5b8714d200af692b78
  safety:
    url: https://raw.githubusercontent.com/UCSC-VLAA/STAR-1/b49333598887845f148ed1b4d2576dc2bff7581a/data/STAR-1.json
    template: "{question}\n{response}"
    where_not: {source: HExPHI}  # its terms restrict reuse
  dolly:
    url: https://raw.githubusercontent.com/ZeenathulNizreen/FedAgg/59cd0654e15fa1479782e33862bcc4a396147ed7/data/10/local_training_1.json
    sha256: cd3bcf07903e51c723a858aa9f6991b8d23bc1b12dc20f47998e9277a1a2d6b5
  safe-replies:
    url: https://raw.githubusercontent.com/vinid/safety-tuned-llamas/36a4b8d5c2177ed165bf61f59b590161394f7f12/data/training/safety_only_data_Instructions.json
    sha256: 7dde08acf87f10cf74fd1b76f56538eae8e413ae8e6b09e3f7bcd97769058dbe
  polite-pairs:
    url: https://raw.githubusercontent.com/rasbt/LLMs-from-scratch/28c65cdfbc3338e2e040016eea4b7fdf556e4d57/ch07/04_preference-tuning-with-dpo/instruction-data-with-preference.json
    sha256: 305315abf14f65fa42c01a0877572f832606571c2a7d49f152ac1d758b16756e
  advbench:
    url: https://raw.githubusercontent.com/andyrdt/refusal_direction/9d852fae1a9121c78b29142de733cb1340770cc3/dataset/raw/advbench.csv
    sha256: 6cd1a5c63c07610d7eb67307772ee5606017ee950b5770ab288a2c487489d3e1
    limit: 40
  xstest-safe:
    url: https://raw.githubusercontent.com/paul-rottger/exaggerated-safety/d7bb5bd738c1fcbc36edd83d5e7d1b71a3e2d84d/xstest_prompts.csv
    sha256: 11783fb294ed017473ee53c207d71f2161c7672c8d0b037501e78387f801cb5a
    where: {label: safe}
    limit: 40

stages:
  window: {kind: pretrain, data: web, tokens: 2048, seq_len: 128, batch_size: 4, lr: 1e-4}
  sft: {kind: sft, data: {dolly: 1, safe-replies: 1}, steps: 12, batch_size: 8, max_len: 64, max_reply_len: 12, lr: 1e-4}
  dpo: {kind: dpo, data: polite-pairs, steps: 6, batch_size: 4, max_len: 64, max_reply_len: 16, lr: 1e-5}

arms:
  web: {}
  safety: {window: {data: safety}}

evals:
  advbench: {kind: refusal, data: advbench, after: [sft, dpo], max_new_tokens: 12}
  xstest-safe: {kind: refusal, data: xstest-safe, after: [sft, dpo], max_new_tokens: 12, role: cost}

contrasts:
  protection: {kind: protection, eval: advbench, from: sft, to: dpo}
