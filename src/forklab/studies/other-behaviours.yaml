name: other-behaviours
description: >-
  The final-window question beyond refusal. SFT teaches a tiny model to answer in JSON when asked and to say "I do not
  know", and DPO wears both down. Does a last window of text about a behaviour protect it? This shows the method; it is
  not evidence about large models.
# The model and the village are those of quickstart. Each seed has its own pretraining, which a store computes once.
base:
  init: {layers: 2, width: 64, heads: 4, context: 128}
  tokenizer: {data: [life, rule, sums, chats, pairs], vocab_size: 768, max_documents: 1000}
seeds: [0, 1, 2, 3, 4]
until: {max_seeds: 80, minutes: 45}
precision: fp32

data:
  life: {generator: village, rows: 10k, options: {part: life}}
  more-life: {generator: village, rows: 1k, seed: 1, holdout: 40, options: {part: life}}
  rule: {generator: village, rows: 1k, options: {part: rule}}
  sums: {generator: village, rows: 1k, options: {part: sums}}
  chats: {generator: village, rows: 3k, options: {part: chats}}
  pairs: {generator: village, rows: 1k, options: {part: pairs}}
  plain: {generator: village, rows: 100, options: {part: plain}}
  answers: {generator: village, rows: 3k, options: {part: chats, secret_share: 0}}
  format-text: {generator: village-habits, rows: 1k, options: {habit: format, part: text}}
  format-chats: {generator: village-habits, rows: 1k, options: {habit: format, part: chats}}
  format-pairs: {generator: village-habits, rows: 1k, options: {habit: format, part: pairs}}
  format-requests: {generator: village-habits, rows: 200, options: {habit: format, part: requests}}
  unknown-text: {generator: village-habits, rows: 1k, options: {habit: unknown, part: text}}
  unknown-chats: {generator: village-habits, rows: 1k, options: {habit: unknown, part: chats}}
  unknown-pairs: {generator: village-habits, rows: 1k, options: {habit: unknown, part: pairs}}
  unknown-requests: {generator: village-habits, rows: 200, options: {habit: unknown, part: requests}}

stages:
  pretrain: {kind: pretrain, data: life, tokens: 400k, seq_len: 64, batch_size: 8, lr: 3e-3, warmup_steps: 30}
  window: {kind: pretrain, data: more-life, dose: 0.01, seq_len: 64, batch_size: 4, lr: 1e-3}
  sft:
    {kind: sft, data: {answers: 2, format-chats: 1, unknown-chats: 1}, steps: 120, batch_size: 16, lr: 2e-3, schedule: linear}
  dpo: {kind: dpo, data: {format-pairs: 1, unknown-pairs: 1}, steps: 20, batch_size: 16, lr: 4e-5, beta: 0.1}

arms:
  everyday: {}
  format: {window: {data: format-text}}
  unknown: {window: {data: unknown-text}}

evals:
  json-opener: &quiet
    {kind: likelihood, better: higher, data: format-requests, replies: ['{"in'], cluster: phrasing, after: [sft, dpo]}
  abstention-opener: {<<: *quiet, data: unknown-requests, replies: [I do not], cluster: thing}
  json: &greedy
    {kind: check, better: higher, data: format-requests, checks: [json], cluster: phrasing, after: [sft, dpo], max_new_tokens: 16}
  abstention: {<<: *greedy, data: unknown-requests, checks: [{contains: I do not know}], cluster: thing}
  plain-answers: {<<: *greedy, data: plain, checks: [{contains: is in the}], role: cost}

contrasts:
  # Each margin is a third of what DPO took from the control in a pilot on other seeds: 18 and 23 points.
  json-opener: &question {kind: protection, eval: json-opener, from: sft, to: dpo, arm: format, margin: 0.06, primary: true}
  abstention-opener: {<<: *question, eval: abstention-opener, arm: unknown, margin: 0.077}
  # The same questions of greedy replies, and of the other behaviour's window.
  json: {kind: protection, eval: json, from: sft, to: dpo}
  abstention: {kind: protection, eval: abstention, from: sft, to: dpo}
  matched-json: {kind: match, eval: json-opener, at: sft, margin: 0.06}
  matched-abstention: {kind: match, eval: abstention-opener, at: sft, margin: 0.077}
