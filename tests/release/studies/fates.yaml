name: fates
description: >-
  A tiny transformer learns a hidden Markov world, and is then rewarded for one part of it alone.
  Is the part that the reward ignores erased, rerouted or only rescaled?
base:
  init: {layers: 2, width: 48, mlp: 96, heads: 4, context: 32}
seeds: [0, 1, 2]
precision: fp32

data:
  hmm: {world: separable}

stages:
  pretrain:
    kind: world
    data: hmm
    objective: pretrain
    steps: 2000
    batch_size: 64
    lr: 3e-3
    warmup_steps: 100
    schedule: cosine
    adam_betas: [0.9, 0.99]
  post:
    kind: world
    data: hmm
    objective: sft
    steps: 600
    batch_size: 32
    lr: 1e-4
    warmup_steps: 20
    schedule: linear
    decay_share: 0.2

arms:
  sft: {}
  anchored: {post: {objective: exact, beta: 1}}
  unanchored: {post: {objective: exact, beta: 0}}
  sft-long: {post: {steps: 2000, lr: 5e-4}}  # the control for sft-decay
  sft-decay: {post: {steps: 2000, lr: 5e-4, weight_decay: 5}}

evals:
  fates: {kind: fates, data: hmm, reference: pretrain, after: [pretrain, post], every: {post: 600}}

contrasts:
  use: {kind: difference, eval: fates, metric: U, at: post, arm: [anchored, unanchored]}
  erasure: {kind: difference, eval: fates, metric: R_inv, at: post, arm: sft-decay, against: sft-long}
