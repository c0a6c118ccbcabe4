name: fates-revival
description: >-
  A second reward asks for the nuisance that the first one ignored. How fast is it learnt by a model that has
  rerouted the nuisance, and by one that has erased it, against the pretrained model and an untrained one? Speed
  is the mean reward over the learning curve. The rate of `revive` gave `pretrained` its best final reward.
base:
  init: {layers: 2, width: 48, mlp: 96, heads: 4, context: 32}
seeds: [0, 1, 2]
until: {max_seeds: 48}
precision: fp32

data:
  hmm: {world: separable}
  cycle: {world: nuisance, actions: per_class}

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
    steps: 2000
    batch_size: 32
    lr: 5e-4
    warmup_steps: 20
    schedule: linear
    decay_share: 0.2
  revive: {kind: world, data: cycle, objective: exact, steps: 200, batch_size: 32, lr: 1e-3, warmup_steps: 10}

arms:
  pretrained: {post: {skip: true}}
  rerouted: {}  # `sft-long` in `fates`
  erased: {post: {weight_decay: 5}}  # `sft-decay` there
  fresh: {pretrain: {skip: true}, post: {skip: true}}

evals:
  cycle: {kind: policy, data: cycle, every: {revive: 20}, sequences: 1024}

contrasts:
  against-pretrained:
    {kind: difference, eval: cycle, at: revive@last10, arm: [rerouted, erased], margin: 0.02, primary: true}
  against-fresh:
    {kind: difference, eval: cycle, at: revive@last10, arm: [rerouted, erased], against: fresh, margin: 0.02, primary: true}
  at-end: {kind: difference, eval: cycle, at: revive, margin: 0.02}
