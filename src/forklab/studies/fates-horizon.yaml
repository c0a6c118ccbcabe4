name: fates-horizon
description: >-
  A boat must end at one place of a ring, and a hidden wind pushes it between actions. The last action needs
  only the place, and the earlier ones the wind too. Does a reward at the end keep the wind, where a myopic
  reward lets it go? A third variable never matters. The schedule and the decay are those of `fates-decay`.
base:
  init: {layers: 2, width: 48, mlp: 96, heads: 4, context: 32}
seeds: [0, 1, 2]
until: {max_seeds: 6, minutes: 45}
precision: fp32

data:
  sea: {world: drift, spacing: 2, decisions: 3, query: false}

stages:
  pretrain:
    kind: world
    data: sea
    objective: pretrain
    steps: 2000
    batch_size: 64
    lr: 3e-3
    warmup_steps: 100
    schedule: cosine
    adam_betas: [0.9, 0.99]
  post:
    kind: world
    data: sea
    objective: grpo
    steps: 2000
    batch_size: 16
    lr: 5e-4
    warmup_steps: 20
    schedule: linear
    decay_share: 0.2

arms:
  myopic: {post: {credit: next}}
  end: {}
  myopic-decay: {post: {credit: next, weight_decay: 5}}
  end-decay: {post: {weight_decay: 5}}

evals:
  horizon: {kind: horizon, data: sea, reference: pretrain, after: pretrain, every: {post: 200}}

contrasts:
  # Under decay the myopic control swings from one checkpoint to the next, so the last three are averaged.
  later: &later
    {kind: difference, eval: horizon, metric: R_later, at: post@last3, arm: end, margin: 0.05, primary: true}
  later-decay: &decay {<<: *later, arm: end-decay, against: myopic-decay}
  never-decay: {<<: *decay, metric: R_never, margin: 0.1, primary: false}
  foresight: {<<: *later, metric: foresight, margin: 0.1, primary: false}
  room: {<<: *later, metric: A_later, margin: 0.1, primary: false}
  # A control that decay has broken would lose the wind too. The best myopic player earns 0.29.
  intact: {kind: level, eval: horizon, metric: reward, at: post@last3, arm: [myopic, myopic-decay], value: 0.29, margin: 0.05}
