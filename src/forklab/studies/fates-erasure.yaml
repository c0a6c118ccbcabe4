name: fates-erasure
description: >-
  Erasure on the paper's schedule, a weight decay of 1 for 50,000 steps. Does the invisible part go entirely,
  does it go alone, and does a nonlinear probe still find it? The model is that of `fates`, since a larger one
  would not finish these steps in 45 minutes on 2 cores.
base:
  init: {layers: 2, width: 48, mlp: 96, heads: 4, context: 32}
seeds: [0, 1, 2, 3, 4]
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
  post:
    kind: world
    data: hmm
    objective: sft
    steps: 50k
    batch_size: 32
    lr: 1e-4
    warmup_steps: 20
    schedule: linear
    decay_share: 0.2

arms:  # A control would double the time. To add one: --set 'arms.sft-long={}' --set control=sft-long
  sft-decay: {post: {weight_decay: 1}}

evals:
  fates: {kind: fates, data: hmm, reference: pretrain, after: [pretrain, post], every: {post: 10k}}

contrasts:
  depth:  # the paper's figure
    {kind: level, eval: fates, metric: R_inv, at: post, arm: sft-decay, value: 0.001, margin: 0.05, primary: true}
  visible: {kind: level, eval: fates, metric: R_vis, at: post, arm: sft-decay, value: 1, margin: 0.2, primary: true}
  nonlinear:
    {kind: level, eval: fates, metric: r2_inv_nonlinear, at: post, arm: sft-decay, value: 0, margin: 0.1, primary: true}
