name: fates-tour
description: >-
  One short run of every objective, action design, world and architecture of the fates instrument. With one seed
  and 200 steps it shows how to write each, and is no evidence about any.
base:
  init: {layers: 2, width: 48, mlp: 96, heads: 4, context: 32}
precision: fp32

data:
  hmm: {world: separable}

stages:
  pretrain:  # as in `fates`, so that one store trains it once
    kind: world
    data: hmm
    objective: pretrain
    steps: 2000
    batch_size: 64
    lr: 3e-3
    warmup_steps: 100
    schedule: cosine
    adam_betas: [0.9, 0.99]
  post: {kind: world, data: hmm, objective: sft, steps: 200, batch_size: 32, lr: 3e-4, warmup_steps: 20}

arms:
  sft-head: {post: {train: head, lr: 3e-3}}
  dpo: {post: {objective: dpo, beta: 0.1}}
  grpo: {post: {objective: grpo}}
  grpo-anchored: {post: {objective: grpo, beta: 1}}
  dr-grpo: {post: {objective: dr_grpo}}
  reinforce: {post: {objective: reinforce}}
  per-class: {data: {hmm: {actions: per_class}}}
  gru: &gru
    base: {init: {architecture: gru, width: 32}}
    pretrain: {steps: 300, lr: 2e-2, warmup_steps: 10}
    post: {lr: 3e-3}
  gru-fresh: {<<: *gru, data: {hmm: {actions: fresh}}}
  gru-all-visible: {<<: *gru, data: {hmm: {world: all-visible}}}
  gru-clock: {<<: *gru, data: {hmm: {world: clock, spacing: 6}}}
  gru-next-token: {<<: *gru, post: {lr: 3e-3, next_token_weight: 1}}
  gru-entangled: {<<: *gru, data: {hmm: {world: entangled}}}
  gru-mess3: {<<: *gru, data: {hmm: {world: mess3}}}

evals:
  fates: {kind: fates, data: hmm, after: post, sequences: 2048}
