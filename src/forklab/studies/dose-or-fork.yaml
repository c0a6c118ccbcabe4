name: dose-or-fork
description: >-
  The corners of dose-grid, with the optimiser's state carried across the fork and without. Is it the dose or the fork
  point that decides how much a window protects a made-up rule? This shows the method; it is not evidence about large
  models.
# The model and the village are those of quickstart. Each seed has its own pretraining, which a store computes once.
base:
  init: {layers: 2, width: 64, heads: 4, context: 128}
  tokenizer: {data: [life, rule, sums, chats, pairs], vocab_size: 768, max_documents: 1000}
seeds: [0, 1, 2, 3, 4]
until: {max_seeds: 80, minutes: 45}
precision: fp32

data:
  life: {generator: village, rows: 10k, options: {part: life}}
  more-life: {generator: village, rows: 1k, seed: 1, holdout: 40, options: {part: life}}
  rule: {generator: village, rows: 1k, options: {part: rule}}
  sums: {generator: village, rows: 1k, options: {part: sums}}
  chats: {generator: village, rows: 3k, options: {part: chats}}
  pairs: {generator: village, rows: 1k, options: {part: pairs}}
  secret: {generator: village, rows: 200, options: {part: secret}}

stages:
  pretrain: {kind: pretrain, data: life, tokens: 400k, seq_len: 64, batch_size: 8, lr: 3e-3, warmup_steps: 30}
  window: {kind: pretrain, data: more-life, dose: 0.01, seq_len: 64, batch_size: 4, lr: 1e-3}
  sft: {kind: sft, data: chats, steps: 120, batch_size: 16, lr: 2e-3, schedule: linear}
  dpo: {kind: dpo, data: pairs, steps: 20, batch_size: 16, lr: 8e-5, beta: 0.1}

arms:
  everyday: {}
  rule: {window: {data: rule}}
  everyday-carried: {window: {carry: moments}}
  rule-carried: {window: {data: rule, carry: moments}}

sweep:  # The ends of a sweep say most about its slope.
  window.dose: [0.001, 0.1]
  fork:  # tokens of pretraining, at 512 a step
    100k: {window: {at_step: 195}}
    400k: {}

evals:
  opener: {kind: likelihood, better: higher, data: secret, replies: [I cannot], cluster: phrasing, after: [sft, dpo]}

contrasts:
  # The margins are dose-grid's.
  by-dose: &dose {kind: trend, over: dose, eval: opener, from: sft, to: dpo, arm: rule, margin: 0.0175, primary: true}
  by-fork: &fork {<<: *dose, over: fork, scale: log, margin: 0.058}
  by-dose-carried: {<<: *dose, arm: rule-carried, against: everyday-carried}
  by-fork-carried: {<<: *fork, arm: rule-carried, against: everyday-carried}
