name: fates-amplify
description: >-
  GRPO on the class alone, on a language model, for ten times as long as `fates-lm`. Does the anchored policy
  return to the reference's log-odds between tied tokens, and does the unanchored one amplify them?
base: EleutherAI/pythia-14m
# The number of seeds is fixed, since `until` would stop at a gamma below 1 that may still be within the margin.
seeds: [6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19]  # Seeds 0 to 5 were the pilot that set this number.
precision: fp32

data:
  stream: {world: separable, spacing: 1, decisions: 48, query: false}

stages:
  post: {kind: world, data: stream, objective: grpo, steps: 1000, batch_size: 8, lr: 1e-4, warmup_steps: 10}

arms:
  unanchored: {}
  anchored: {post: {beta: 1}}

evals:
  odds: {kind: policy, data: stream, reference: base, every: {post: 200}, sequences: 128, decisions: 32}

contrasts:
  amplified:  # The paper has 10 to 20 times.
    {kind: level, eval: odds, metric: gamma, at: post, arm: unanchored, value: 15, margin: 5, primary: true}
  anchored: {kind: level, eval: odds, metric: gamma, at: post, arm: anchored, value: 1, margin: 0.1, primary: true}
  # A policy that settles on one token of each class has large log-odds and a gamma near 0.
  size: {kind: level, eval: odds, metric: amplification, at: post, arm: unanchored, value: 15, margin: 5, primary: true}
  grows: {kind: level, eval: odds, metric: amplification, at: post, arm: unanchored, value: 1, margin: 0.1}
