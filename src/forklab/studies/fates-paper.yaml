name: fates-paper
description: >-
  The sizes and grid of Li, Zheng, Wu and Chen (arXiv 2610.05292): two architectures, four worlds, three action
  designs, six objectives and 50,000 steps of weight decay. The worlds' parameters and the schedules are
  forklab's own. With over 1,200 stages, it is work for many cores or a GPU. Revival and multi-step worlds need other
  sources, so they are in `fates-revival-paper` and `fates-horizon-paper`. The world `clock` and the next-token
  loss are in `fates-needs-paper`.
base:
  init: {layers: 4, width: 128, heads: 4, context: 128}
seeds: [0, 1, 2]
resources: {cpus: 1, memory_gb: 8, minutes: 240, offline: true}
precision: fp32

data:
  hmm: {world: separable, decisions: 8}

stages:
  pretrain:
    kind: world
    data: hmm
    objective: pretrain
    steps: 10k
    batch_size: 128
    lr: 1e-3
    warmup_steps: 200
    schedule: cosine
    adam_betas: [0.9, 0.99]
  post:
    kind: world
    data: hmm
    objective: sft
    steps: 2000
    batch_size: 64
    lr: 1e-4
    warmup_steps: 20
    schedule: linear
    decay_share: 0.2

arms:
  sft: {}
  sft-head: {post: {train: head}}
  dpo: {post: {objective: dpo, beta: 0.1}}
  reinforce: {post: {objective: reinforce}}
  dr-grpo: {post: {objective: dr_grpo}}
  grpo: {post: {objective: grpo}}
  grpo-0_003: {post: {objective: grpo, beta: 0.003}}
  grpo-0_02: {post: {objective: grpo, beta: 0.02}}
  grpo-0_1: {post: {objective: grpo, beta: 0.1}}
  grpo-1: {post: {objective: grpo, beta: 1}}
  unanchored: {post: {objective: exact}}
  exact-0_1: {post: {objective: exact, beta: 0.1}}
  matched: {post: {objective: exact, beta: 0.42}}  # In `separable` its optimum earns 0.83, as SFT's does.
  anchored: {post: {objective: exact, beta: 1}}
  sft-long: {post: {steps: 50k}}  # the control for sft-decay
  sft-decay: {post: {steps: 50k, weight_decay: 1}}
  anchored-decay: {post: {objective: exact, beta: 1, steps: 50k, weight_decay: 1}}

sweep:
  model:
    transformer: {}
    gru: {base: {init: {architecture: gru, layers: 2}}}
  data.hmm.world: [separable, all-visible, entangled, mess3]
  data.hmm.actions: [tied, per_class, fresh]

evals:
  fates: {kind: fates, data: hmm, reference: pretrain, after: [pretrain, post], every: {post: 10k}, sequences: 16384}
  geometry: {kind: geometry, data: hmm, reference: pretrain, after: post, sequences: 16384}

contrasts:
  recoverable: {kind: difference, eval: fates, metric: R_vis, at: post, arm: [anchored, unanchored]}
  erasure: {kind: difference, eval: fates, metric: R_vis, at: post, arm: [sft-decay, anchored-decay], against: sft-long}
  # The questions of the small studies, at the point of the grid that they use.
  matched-reward:
    {kind: match, eval: fates, metric: reward, at: post, margin: 0.01,
     arm: "matched[model=transformer,world=separable,actions=tied]"}
  matched-use:
    {kind: difference, eval: fates, metric: U, at: post, margin: 0.1,
     arm: "matched[model=transformer,world=separable,actions=tied]"}
  matched-room:
    {kind: difference, eval: fates, metric: A, at: post, margin: 0.1,
     arm: "matched[model=transformer,world=separable,actions=tied]"}
  matched-invisible:
    {kind: difference, eval: fates, metric: R_inv, at: post, margin: 0.05,
     arm: "matched[model=transformer,world=separable,actions=tied]"}
  use-off:
    {kind: level, eval: fates, metric: U, at: post, margin: 0.05, value: 0.6,
     arm: "grpo-0_003[model=transformer,world=separable,actions=tied]"}
  use-on:
    {kind: level, eval: fates, metric: U, at: post, margin: 0.05, value: 0.6,
     arm: "grpo-0_02[model=transformer,world=separable,actions=tied]"}
  kept:
    {kind: level, eval: fates, metric: R_inv, at: post, margin: 0.1, value: 0.64,
     arm: "anchored-decay[model=transformer,world=separable,actions=tied]"}
  depth:
    {kind: level, eval: fates, metric: R_inv, at: post, margin: 0.05, value: 0.001,
     arm: "sft-decay[model=transformer,world=separable,actions=tied]"}
  nonlinear:
    {kind: level, eval: fates, metric: r2_inv_nonlinear, at: post, margin: 0.1, value: 0,
     arm: "sft-decay[model=transformer,world=separable,actions=tied]"}
  rotation:
    {kind: difference, eval: geometry, metric: rotation, at: post, margin: 5,
     arm: "anchored[model=transformer,world=separable,actions=tied]"}
  body:
    {kind: level, eval: geometry, metric: U_old_head, at: post, margin: 0.1, value: 1,
     arm: "sft[model=transformer,world=separable,actions=tied]"}
  head:
    {kind: level, eval: geometry, metric: U_new_head, at: post, margin: 0.1, value: 1,
     arm: "sft[model=transformer,world=separable,actions=tied]"}
