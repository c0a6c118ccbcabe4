name: fates-needs-paper
description: >-
  `fates-needs` at the sizes of Li, Zheng, Wu and Chen (arXiv 2610.05292), with their weight decay of 1 for
  50,000 steps. Is a distinction kept if any term of the objective needs it, in a transformer and in a GRU?
base:
  init: {architecture: gpt2, layers: 4, width: 128, heads: 4, context: 32}
seeds: [0, 1, 2, 3, 4]
resources: {cpus: 1, memory_gb: 8, minutes: 240, offline: true}
precision: fp32

data:
  hmm: {world: clock, spacing: 6}

# The schedules are those of `fates-paper`, but the GRU pretrains at the rate that it has in `fates-needs`.
# The margins are those of `fates-needs`. Nothing was tuned at this size.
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
    steps: 50k
    batch_size: 64
    lr: 1e-4
    warmup_steps: 20
    schedule: linear
    decay_share: 0.2

arms:
  sft-long: {}
  sft-decay: {post: {weight_decay: 1}}
  next-token-decay: {post: {weight_decay: 1, next_token_weight: 1}}
  anchored-decay: {post: {objective: exact, beta: 1, weight_decay: 1}}

sweep:
  model:
    transformer: {}
    gru: {base: {init: {architecture: gru, layers: 2}}, pretrain: {lr: 1e-2}}

evals:
  fates: {kind: fates, data: hmm, reference: pretrain, after: [pretrain, post], every: {post: 10k}, sequences: 16384}

contrasts:
  erasure: &question
    {kind: difference, eval: fates, metric: R_inv, at: post, arm: sft-decay, margin: 0.1, primary: true}
  selective: {<<: *question, metric: R_inv - R_vis, arm: [sft-decay, anchored-decay]}
  next-token: {<<: *question, arm: next-token-decay, against: sft-decay}
  same-line: &line {<<: *question, arm: "sft-decay[model=gru]", against: "sft-decay[model=transformer]"}
  same-line-throughout: {<<: *line, at: post@last5, primary: false}
  visible: {<<: *question, metric: R_vis, arm: [sft-decay, next-token-decay, anchored-decay], primary: false}
  kept: {<<: *question, arm: [next-token-decay, anchored-decay], primary: false}
  anchor: {<<: *question, arm: anchored-decay, against: sft-decay, primary: false}
