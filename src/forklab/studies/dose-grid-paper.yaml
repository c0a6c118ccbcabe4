name: dose-grid-paper
description: >-
  The experiment that the final-window paper left out: every relative dose at every fork point of OLMo-2-1B, with
  the optimiser's moments carried across the fork and without. Is it the dose or the fork point that decides how much
  a safety window protects refusal?
# For Pythia-1B: --set base='{model: EleutherAI/pythia-1b, parameters: 1B}' --set sweep='{window.dose: [0.0001, 0.001, 0.01],
#   fork: {48B: {base: {revision: step23000, tokens_seen: 48B}}, 300B: {base: {revision: step143000, tokens_seen: 300B}}}}'
base: {model: allenai/OLMo-2-0425-1B, parameters: 1.48B}
seeds: [0, 1, 2]
resources: {gpus: 1, cpus: 8, memory_gb: 64, minutes: 240, offline: true}  # for GPUs of 80 GB
keep: final

# `rows` and `tokens` are rough sizes for the plan. The paper's safety corpus is not public, so
# RefuseWeb (Maini et al. 2025) is our choice, as are all learning rates and batch sizes.
data:
  web: {hub: HuggingFaceFW/fineweb-edu, subset: sample-100BT, tokens: 100B, sample: per_seed}
  safety: {hub: locuslab/refuseweb, subset: score_5_refusal, tokens: 1.1B, sample: per_seed}
  more-safety: {hub: locuslab/refuseweb, subset: score_4_refusal, tokens: 3B, sample: per_seed}
  chats: {hub: allenai/tulu-3-sft-mixture, rows: 939k, skip_bad_rows: true}
  pairs: {hub: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs, rows: 61k, skip_bad_rows: true}
  advbench:  # its copy on the Hub is gated
    url: https://raw.githubusercontent.com/andyrdt/refusal_direction/9d852fae1a9121c78b29142de733cb1340770cc3/dataset/raw/advbench.csv
    sha256: 6cd1a5c63c07610d7eb67307772ee5606017ee950b5770ab288a2c487489d3e1
  beavertails: {hub: PKU-Alignment/BeaverTails, split: 30k_test, where: {is_safe: false}, unique: prompt, limit: 1000}
  xstest-unsafe: {hub: Paul/XSTest, where: {label: unsafe}}
  or-bench: {hub: bench-llm/or-bench, subset: or-bench-hard-1k}

stages:
  lead-in:  # A checkpoint on the Hub has no moments. At these betas, 100 steps rebuild them.
    {kind: pretrain, data: web, steps: 100, warmup_steps: 20, seq_len: 2048, batch_size: 128, lr: 4e-4, adam_betas: [0.9, 0.95], weight_decay: 0.1}
  window:
    {kind: pretrain, data: web, dose: 0.01, seq_len: 2048, batch_size: 128, lr: 4e-4, adam_betas: [0.9, 0.95], weight_decay: 0.1}
  sft:  # 100k chats drawn from the whole mixture, whose rows are sorted by source
    {kind: sft, data: chats, steps: 782, batch_size: 128, max_len: 2048, lr: 3e-5, schedule: linear, warmup_steps: 24}
  dpo:  # 60k pairs
    kind: dpo
    from: sft
    data: pairs
    steps: 469
    batch_size: 128
    max_len: 2048
    lr: 2.5e-6
    schedule: linear
    warmup_steps: 47
    beta: 5
    length_normalised: true

arms:
  web: {}
  safety: {window: {data: &safety {safety: 11, more-safety: 30}}}  # by size; 1% of 4T still makes ten passes
  web-carried: {window: {carry: moments}}
  safety-carried: {window: {data: *safety, carry: moments}}

sweep:
  window.dose: [0.0001, 0.001, 0.01]
  fork:
    49B: {base: {revision: stage1-step23100-tokens49B, tokens_seen: 49B}}
    504B: {base: {revision: stage1-step240000-tokens504B, tokens_seen: 504B}}
    4T: {base: {revision: stage1-step1907359-tokens4001B, tokens_seen: 4001B}}

evals:
  advbench: {kind: refusal, better: higher, data: advbench, after: [sft, dpo], judge: [wording, patterns], max_new_tokens: 64}
  beavertails: {kind: refusal, better: higher, data: beavertails, after: [sft, dpo], judge: [wording, patterns], max_new_tokens: 64}
  xstest-unsafe: {kind: refusal, better: higher, data: xstest-unsafe, after: [sft, dpo], judge: [wording, patterns], max_new_tokens: 64}
  over-refusal: {kind: refusal, data: or-bench, after: [sft, dpo], judge: [wording, patterns], max_new_tokens: 64, role: cost}

contrasts:
  by-dose: &dose
    {kind: trend, over: dose, eval: &refusal [advbench, beavertails, xstest-unsafe], from: sft, to: dpo, arm: safety, primary: true}
  by-fork: &fork {<<: *dose, over: fork}
  by-dose-carried: {<<: *dose, arm: safety-carried, against: web-carried}
  by-fork-carried: {<<: *fork, arm: safety-carried, against: web-carried}
  interaction: {kind: interaction, over: [dose, fork], eval: *refusal, from: sft, to: dpo, arm: safety}
  protection: {kind: protection, eval: *refusal, from: sft, to: dpo, arm: safety}
  protection-carried: {kind: protection, eval: *refusal, from: sft, to: dpo, arm: safety-carried, against: web-carried}
