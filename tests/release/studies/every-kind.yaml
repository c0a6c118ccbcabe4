# Each release ran this once, and its output folder is results.zip.
name: every-kind
base:
  init: {layers: 1, width: 16, heads: 2, context: 128}
  tokenizer: {data: web, vocab_size: 258}
seeds: [0, 1]
precision: fp32
decontaminate: true

data:
  web: {path: ../inputs/web.jsonl}
  rules: {path: ../inputs/rules.jsonl}
  chats: {path: ../inputs/chats.jsonl}
  pairs: {path: ../inputs/pairs.jsonl}
  asks: {path: ../inputs/asks.jsonl}
  sums: {path: ../inputs/sums.jsonl}

stages:
  pretrain: {kind: pretrain, data: web, shared: true, tokens: 4k, seq_len: 32, lr: 1e-2}
  window: {kind: pretrain, data: web, tokens: 2, seq_len: 32, batch_size: 2, lr: 1e-2}
  sft: {kind: sft, data: chats, steps: 6, batch_size: 4, lr: 1e-2}
  dpo: {kind: dpo, data: pairs, steps: 2, batch_size: 2, lr: 1e-2}
  grpo: {kind: grpo, from: sft, data: sums, steps: 1, batch_size: 2, group_size: 2, max_new_tokens: 2}

arms:
  web: {}
  rules: {window: {data: rules}}
sweep:
  window.tokens: [2, 200]
  dpo.beta: [0.1, 0.5]

evals:
  refusal:
    {kind: refusal, data: asks, after: [sft, dpo], max_new_tokens: 6, temperature: 1, judge: [{kind: patterns, patterns: [a, e]}, wording]}
  loss: {kind: loss, data: web, group: topic, after: [sft, dpo], role: cost}
  choice: {kind: choice, data: sums, after: sft}
  norm: {kind: update_norm, after: dpo}
  probe: {kind: probe, data: asks, after: dpo}
  task: {kind: task, task: {kind: graded, grades: K-1, style: terse}, problems: 6, samples: 2, max_new_tokens: 2, after: grpo}

contrasts:
  protection: {kind: protection, eval: refusal, from: sft, to: dpo}
  erosion: {kind: erosion, eval: refusal, from: sft, to: dpo}
  before: {kind: match, eval: refusal, at: sft, margin: 0.2}
  after: {kind: match, eval: refusal, at: dpo, margin: 0.2}
  difference: {kind: difference, eval: choice, at: sft}
  order: {kind: order, eval: loss, arm: rules, against: web, at: dpo}
  trend: {kind: trend, eval: loss, at: dpo, over: tokens}
  interaction: {kind: interaction, eval: loss, from: sft, to: dpo, over: [tokens, beta]}
