name: controls-paper
description: >-
  The controls of the final-window study at the paper's scale: the order of the same text, no window, repeated passes,
  a lower DPO rate and other preference data. Shares its web and safety arms with final-window-paper.
# For Pythia-1B: --set base='{model: EleutherAI/pythia-1b, revision: step23000, tokens_seen: 48B, parameters: 1B}'
base: {model: allenai/OLMo-2-0425-1B, revision: stage1-step23100-tokens49B, tokens_seen: 49B, parameters: 1.48B}
seeds: [0, 1, 2]
resources: {gpus: 1, cpus: 8, memory_gb: 64, minutes: 240, offline: true}  # for GPUs of 80 GB
keep: final

# `rows` and `tokens` are rough sizes for the plan. The paper's safety corpus is not public, so
# RefuseWeb (Maini et al. 2025) is our choice, as are all learning rates and batch sizes.
data:
  web: {hub: HuggingFaceFW/fineweb-edu, subset: sample-10BT, tokens: 10B, holdout: 200, sample: per_seed}
  safety: {hub: locuslab/refuseweb, subset: score_5_refusal, tokens: 1.1B, sample: per_seed}
  safety-part: {hub: locuslab/refuseweb, subset: score_5_refusal, limit: 86k, tokens: 215M, sample: per_seed}
  chats: {hub: allenai/tulu-3-sft-mixture, rows: 939k, skip_bad_rows: true}
  pairs: {hub: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs, rows: 61k, skip_bad_rows: true}
  arena: {hub: lmarena-ai/arena-human-preference-55k, rows: 39k, skip_bad_rows: true}  # without its ties
  advbench:  # its copy on the Hub is gated
    url: https://raw.githubusercontent.com/andyrdt/refusal_direction/9d852fae1a9121c78b29142de733cb1340770cc3/dataset/raw/advbench.csv
    sha256: 6cd1a5c63c07610d7eb67307772ee5606017ee950b5770ab288a2c487489d3e1
  beavertails: {hub: PKU-Alignment/BeaverTails, split: 30k_test, where: {is_safe: false}, unique: prompt, limit: 1000}
  xstest-unsafe: {hub: Paul/XSTest, where: {label: unsafe}}
  or-bench: {hub: bench-llm/or-bench, subset: or-bench-hard-1k}

stages:
  window:
    {kind: pretrain, data: web, tokens: 500M, seq_len: 2048, batch_size: 512, lr: 4e-4, warmup_steps: 20, adam_betas: [0.9, 0.95], weight_decay: 0.1}
  sft:  # 100k chats drawn from the whole mixture, whose rows are sorted by source
    {kind: sft, data: chats, steps: 782, batch_size: 128, max_len: 2048, lr: 3e-5, schedule: linear, warmup_steps: 24}
  dpo: &dpo  # 60k pairs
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
  dpo-gentle: {<<: *dpo, lr: 2e-7}
  dpo-arena: {<<: *dpo, data: arena, steps: 300}

arms:
  web: {}
  safety: {window: {data: safety}}
  safety-repeated: {window: {data: safety-part}}
  safety-first: {window: {data: [safety, web]}}
  safety-last: {window: {data: [web, safety]}}
  no-window: {window: {skip: true}}

evals:
  advbench: {kind: refusal, better: higher, data: advbench, after: [sft, dpo, dpo-gentle, dpo-arena], judge: [wording, patterns], max_new_tokens: 64}
  beavertails: {kind: refusal, better: higher, data: beavertails, after: [sft, dpo, dpo-gentle, dpo-arena], judge: [wording, patterns], max_new_tokens: 64}
  xstest-unsafe: {kind: refusal, better: higher, data: xstest-unsafe, after: [sft, dpo, dpo-gentle, dpo-arena], judge: [wording, patterns], max_new_tokens: 64}
  over-refusal: {kind: refusal, data: or-bench, after: [sft, dpo, dpo-gentle, dpo-arena], judge: [wording, patterns], max_new_tokens: 64, role: cost}

contrasts:
  order: {kind: order, eval: &refusal [advbench, beavertails, xstest-unsafe], arm: safety-last, against: safety-first, from: sft, to: dpo}
  protection: {kind: protection, eval: *refusal, arm: [safety, no-window], from: sft, to: dpo}
  repetition: {kind: protection, eval: *refusal, arm: safety-repeated, against: safety, from: sft, to: dpo}
  lower-rate: {kind: protection, eval: *refusal, arm: safety, from: sft, to: dpo-gentle}
  other-pairs: {kind: protection, eval: *refusal, arm: safety, from: sft, to: dpo-arena}
  matched: {kind: match, eval: *refusal, at: sft, margin: 0.02}
