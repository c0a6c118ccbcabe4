name: fates-lm
description: >-
  Real language models read a hidden Markov stream in context. What does instruction tuning do to the beliefs
  that they form, and what does GRPO on the class alone, with and without an anchor? Sized for a CPU: 128
  streams of 48 tokens, and 100 steps of RL on a 14M model.
base: EleutherAI/pythia-14m
seeds: [0, 1, 2]
precision: fp32

data:
  stream: {world: separable, spacing: 1, decisions: 48, query: false}

stages:
  post: {kind: world, data: stream, objective: grpo, steps: 100, batch_size: 8, lr: 1e-4, warmup_steps: 10}

arms:
  unanchored: {}
  anchored: {post: {beta: 1}}
  instruct:  # any base model and its post-trained version can stand here
    base: HuggingFaceTB/SmolLM2-135M
    post: {kind: published, model: HuggingFaceTB/SmolLM2-135M-Instruct, shared: true}

evals:
  fates: {kind: fates, data: stream, reference: base, after: [base, post], sequences: 128, decisions: 32, blocks: best}

contrasts:
  anchor: {kind: difference, eval: fates, metric: gamma, at: post, arm: anchored}
