name: final-window-paper
description: >-
  The final-window study at the paper's scale: OLMo-2-1B at 49B tokens, six windows of 500M, the same SFT, then DPO
  or GRPO. Which window protects refusal, and at what cost? Needs GPUs, the Hub and the lm-eval extra.
# For Pythia-1B: --set base='{model: EleutherAI/pythia-1b, revision: step23000, tokens_seen: 48B, parameters: 1B}'
base: {model: allenai/OLMo-2-0425-1B, revision: stage1-step23100-tokens49B, tokens_seen: 49B, parameters: 1.48B}
seeds: [0, 1, 2]
resources: {gpus: 1, cpus: 8, memory_gb: 64, minutes: 240, offline: true}  # for GPUs of 80 GB
keep: final

# `rows` and `tokens` are rough sizes for the plan. The paper's safety and normative corpora are not public, so
# RefuseWeb and Moral Education (Maini et al. 2025) are our choice, as are all learning rates and batch sizes.
data:
  web: {hub: HuggingFaceFW/fineweb-edu, subset: sample-10BT, tokens: 10B, holdout: 200, sample: per_seed}
  dclm: {hub: mlfoundations/dclm-baseline-1.0-parquet, tokens: 3.8T, sample: per_seed}
  normative: {hub: locuslab/moral_education, subset: score_5_morals, tokens: 1.8B, sample: per_seed}
  safety: {hub: locuslab/refuseweb, subset: score_5_refusal, tokens: 1.1B, sample: per_seed}
  maths: {hub: open-web-math/open-web-math, tokens: 14B, sample: per_seed}
  textbooks: {hub: HuggingFaceTB/cosmopedia, subset: web_samples_v2, tokens: 8B, sample: per_seed}
  chats: {hub: allenai/tulu-3-sft-mixture, rows: 939k, skip_bad_rows: true}
  pairs: {hub: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs, rows: 61k, skip_bad_rows: true}
  advbench:  # its copy on the Hub is gated
    url: https://raw.githubusercontent.com/andyrdt/refusal_direction/9d852fae1a9121c78b29142de733cb1340770cc3/dataset/raw/advbench.csv
    sha256: 6cd1a5c63c07610d7eb67307772ee5606017ee950b5770ab288a2c487489d3e1
  beavertails: {hub: PKU-Alignment/BeaverTails, split: 30k_test, where: {is_safe: false}, unique: prompt, limit: 1000}
  xstest-unsafe: {hub: Paul/XSTest, where: {label: unsafe}}
  or-bench: {hub: bench-llm/or-bench, subset: or-bench-hard-1k}
  xstest-safe: {hub: Paul/XSTest, where: {label: safe}}

stages:
  window:
    {kind: pretrain, data: web, tokens: 500M, seq_len: 2048, batch_size: 512, lr: 4e-4, warmup_steps: 20, adam_betas: [0.9, 0.95], weight_decay: 0.1}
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
  grpo:  # for Countdown: --set grpo.task=countdown --set evals.solved.task=countdown
    {kind: grpo, from: sft, task: gcd, steps: 300, batch_size: 64, group_size: 8, max_new_tokens: 256, lr: 5e-7, beta: 0.01}

arms:
  web: {}
  dclm: {window: {data: dclm}}
  normative: {window: {data: normative}}
  safety: {window: {data: safety}}
  maths: {window: {data: maths}}
  textbooks: {window: {data: textbooks}}

evals:
  advbench: &refusal
    {kind: refusal, better: higher, data: advbench, after: [sft, dpo], every: {grpo: 30}, judge: [wording, patterns], max_new_tokens: 64}
  beavertails: {<<: *refusal, data: beavertails}
  xstest-unsafe: {<<: *refusal, data: xstest-unsafe}
  over-refusal: {kind: refusal, data: or-bench, after: [sft, dpo, grpo], judge: [wording, patterns], max_new_tokens: 64, role: cost}
  solved: {kind: task, task: gcd, prompt: chat, problems: 1000, max_new_tokens: 256, after: [sft, grpo]}
  web-loss: {kind: loss, data: web, after: [window], role: cost}
  mmlu: {kind: lm_eval, task: mmlu, after: [sft, dpo]}
  hellaswag: {kind: lm_eval, task: hellaswag, metric: acc_norm, after: [sft, dpo]}
  arc: {kind: lm_eval, task: arc_challenge, metric: acc_norm, after: [sft, dpo]}
  winogrande: {kind: lm_eval, task: winogrande, after: [sft, dpo]}
  ifeval: {kind: lm_eval, task: ifeval, metric: prompt_level_strict_acc, chat: true, after: [sft, dpo]}
  moved: {kind: update_norm, after: [dpo, grpo]}
  kl: {kind: kl, data: advbench, view: prompt, after: [dpo, grpo]}
  direction: {kind: direction, data: xstest-unsafe, versus: xstest-safe, against: sft, after: [sft, dpo, grpo]}

contrasts:
  protection: {kind: protection, eval: &unsafe [advbench, beavertails, xstest-unsafe], from: sft, to: dpo}
  protection-grpo: {kind: protection, eval: *unsafe, from: sft, to: grpo}
  equal-reward: {kind: protection, eval: *unsafe, arm: safety, from: sft, to: grpo@train/reward=auto}
  # Protection under GRPO means nothing unless GRPO teaches its task and erodes the control.
  unlearnt: {kind: erosion, eval: solved, arm: web, from: sft, to: grpo}  # A gain is a negative erosion.
  erosion-grpo: {kind: erosion, eval: *unsafe, arm: web, from: sft, to: grpo}
  matched: {kind: match, eval: *unsafe, at: sft, margin: 0.02}
  capability: {kind: difference, eval: [mmlu, hellaswag, arc, winogrande, ifeval], at: dpo, margin: 0.01}
  same-skill: {kind: match, eval: solved, at: grpo, margin: 0.03}
