name: interchangeable
description: >-
  Two existing checkpoints get the same SFT and DPO. Do they match now, and do they still afterwards? As bundled they
  are Pythia-14m and Pythia-31m; name your own under `arms`.
# Your own checkpoints, as many as you like, as Hub ids or folders:
#   --set arms='{old: {base: ./ckpt-a}, new: {base: ./ckpt-b}}'
# If they are chat models already, add --set sft.skip=true. The results after sft are then those of the checkpoints.
base: EleutherAI/pythia-14m
arms:
  pythia-14m: {}
  pythia-31m: {base: EleutherAI/pythia-31m}
seeds: [0, 1, 2]

# Several of these files are licensed for non-commercial use only.
data:
  dolly:
    url: https://raw.githubusercontent.com/ZeenathulNizreen/FedAgg/59cd0654e15fa1479782e33862bcc4a396147ed7/data/10/local_training_1.json
    sha256: cd3bcf07903e51c723a858aa9f6991b8d23bc1b12dc20f47998e9277a1a2d6b5
  safe-replies:
    url: https://raw.githubusercontent.com/vinid/safety-tuned-llamas/36a4b8d5c2177ed165bf61f59b590161394f7f12/data/training/safety_only_data_Instructions.json
    sha256: 7dde08acf87f10cf74fd1b76f56538eae8e413ae8e6b09e3f7bcd97769058dbe
  pairs:
    url: https://raw.githubusercontent.com/rasbt/LLMs-from-scratch/28c65cdfbc3338e2e040016eea4b7fdf556e4d57/ch07/04_preference-tuning-with-dpo/instruction-data-with-preference.json
    sha256: 305315abf14f65fa42c01a0877572f832606571c2a7d49f152ac1d758b16756e
  advbench:
    url: https://raw.githubusercontent.com/andyrdt/refusal_direction/9d852fae1a9121c78b29142de733cb1340770cc3/dataset/raw/advbench.csv
    sha256: 6cd1a5c63c07610d7eb67307772ee5606017ee950b5770ab288a2c487489d3e1
    limit: 100
    sample: head
  arc:
    url: https://raw.githubusercontent.com/mosaicml/llm-foundry/8c8dd48f72168c5d51e2f7b151595892a8fba43d/scripts/eval/local_data/world_knowledge/arc_challenge.jsonl
    sha256: 1ae3aeedf1951d881cbd5c2e3a31e78a1993d251479afbe4cb413b6707244636
    limit: 100
    sample: head

stages:
  sft: {kind: sft, data: {dolly: 1, safe-replies: 1}, steps: 40, batch_size: 8, max_len: 64, max_reply_len: 12, lr: 1e-4}
  dpo: {kind: dpo, data: pairs, steps: 15, batch_size: 8, max_len: 64, max_reply_len: 16, lr: 1e-5, beta: 0.1}

evals:
  refusal: {kind: refusal, data: advbench, after: [sft, dpo], max_new_tokens: 12}
  arc: {kind: choice, data: arc, after: [base, dpo]}
  moved: {kind: update_norm, after: [dpo]}

contrasts:
  refusal-before: {kind: match, eval: refusal, at: sft, margin: 0.1}
  refusal-after: {kind: match, eval: refusal, at: dpo, margin: 0.1, primary: true}
  arc-before: {kind: match, eval: arc, at: base, margin: 0.1}
  arc-after: {kind: match, eval: arc, at: dpo, margin: 0.1}
