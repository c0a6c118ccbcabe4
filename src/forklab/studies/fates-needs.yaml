name: fates-needs
description: >-
  Is a distinction kept if any term of the objective needs it? SFT needs neither part of the belief that the
  reward ignores, an anchor needs the visible part, and a next-token loss needs both. In `clock` the visible part
  does not predict the invisible one, which needs a long memory. Each arm runs in a transformer and in a GRU.
base:
  # With rotary positions, a model of this size holds little more of the invisible part than the last 8 tokens.
  init: {architecture: gpt2, layers: 2, width: 48, mlp: 96, heads: 4, context: 32}
seeds: [0, 1, 2, 3, 4]
until: {max_seeds: 15, looks: [5, 15]}
precision: fp32

data:
  hmm: {world: clock, spacing: 6}  # Every decision falls after whole turns of the cycle.

# The world, the models and their pretraining were chosen on pretrained models alone, with seeds from 1000. The
# schedule, the decay and the margins are those of `fates-decay`. Of the treated arms, only the reward was seen.
stages:
  pretrain:
    kind: world
    data: hmm
    objective: pretrain
    steps: 3000
    batch_size: 64
    lr: 6e-3
    warmup_steps: 100
    schedule: linear
    decay_share: 0.3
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

arms:
  sft-long: {}
  sft-decay: {post: {weight_decay: 5}}
  next-token-decay: {post: {weight_decay: 5, next_token_weight: 1}}
  anchored-decay: {post: {objective: exact, beta: 1, weight_decay: 5}}

sweep:
  model:
    transformer: {}
    gru: {base: {init: {architecture: gru, width: 32}}, pretrain: {steps: 1500, lr: 1e-2}}

evals:
  fates: {kind: fates, data: hmm, reference: pretrain, after: [pretrain, post], every: {post: 1000}}

contrasts:
  erasure: &question
    {kind: difference, eval: fates, metric: R_inv, at: post, arm: sft-decay, margin: 0.1, primary: true}
  # Below zero, the invisible part has lost more than the visible one.
  selective: {<<: *question, metric: R_inv - R_vis, arm: [sft-decay, anchored-decay]}
  next-token: {<<: *question, arm: next-token-decay, against: sft-decay}
  same-line: &line {<<: *question, arm: "sft-decay[model=gru]", against: "sft-decay[model=transformer]"}
  same-line-halfway: {<<: *line, at: post@1000, primary: false}
  visible: {<<: *question, metric: R_vis, arm: [sft-decay, next-token-decay, anchored-decay], primary: false}
  kept: {<<: *question, arm: [next-token-decay, anchored-decay], primary: false}
  anchor: {<<: *question, arm: anchored-decay, against: sft-decay, primary: false}
