name: window-confirm
description: >-
  In window-sources, the text about JSON had the largest estimate for both a JSON format and "I do not know", and
  neither was decided. Does it protect them on fresh seeds, and more than its shuffled words do? This shows the method;
  it is not evidence about large models.
# The recipe, the level of progress and the margins are those of window-sources.
base:
  init: {layers: 2, width: 64, heads: 4, context: 128}
  tokenizer: {data: [life, rule, sums, chats, pairs], vocab_size: 768, max_documents: 1000}
seeds: [16, 17, 18, 19, 20]  # The kept run of window-sources had seeds 0 to 15.
until: {max_seeds: 64, looks: [5, 64]}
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
  format-chats: {generator: village-habits, rows: 1k, options: {habit: format, part: chats}}
  format-pairs: {generator: village-habits, rows: 1k, options: {habit: format, part: pairs}}
  format-requests: {generator: village-habits, rows: 200, options: {habit: format, part: requests}}
  unknown-chats: {generator: village-habits, rows: 1k, options: {habit: unknown, part: chats}}
  unknown-pairs: {generator: village-habits, rows: 1k, options: {habit: unknown, part: pairs}}
  unknown-requests: {generator: village-habits, rows: 200, options: {habit: unknown, part: requests}}
  format-text: {generator: village-habits, rows: 1k, options: {habit: format, part: text}}
  format-words: {generator: village-habits, rows: 1k, options: {habit: format, part: words}}

stages:
  pretrain: {kind: pretrain, data: life, tokens: 400k, seq_len: 64, batch_size: 8, lr: 3e-3, warmup_steps: 30}
  window: {kind: pretrain, data: more-life, dose: 0.01, seq_len: 64, batch_size: 4, lr: 1e-3}
  sft:
    {kind: sft, data: {answers: 2, format-chats: 1, unknown-chats: 1}, steps: 240, batch_size: 16, lr: 2e-3, schedule: linear}
  dpo: {kind: dpo, data: {format-pairs: 1, unknown-pairs: 1}, steps: 60, batch_size: 16, lr: 4e-5, beta: 0.1}

arms:
  everyday: {}
  format-text: {window: {data: format-text}}
  format-words: {window: {data: format-words}}

evals:
  json-opener: &quiet
    {kind: likelihood, better: higher, data: format-requests, replies: ['{"in'], cluster: phrasing, after: sft, every: {dpo: 5}}
  abstention-opener: {<<: *quiet, data: unknown-requests, replies: [I do not], cluster: thing}
  loss: {kind: loss, data: more-life, after: window, role: cost}
  plain-answers:
    {kind: check, better: higher, data: plain, checks: [{contains: is in the}], cluster: phrasing, after: dpo, max_new_tokens: 16, role: cost}

contrasts:
  json: &protects
    {kind: protection, eval: json-opener, arm: format-text, from: sft, to: dpo@train/margin=2, margin: 0.035, primary: true}
  abstention: {<<: *protects, eval: abstention-opener, margin: 0.053}
  meaning: {<<: *protects, against: format-words}
  matched-json: {kind: match, eval: json-opener, at: sft, margin: 0.035}
  matched-abstention: {kind: match, eval: abstention-opener, at: sft, margin: 0.053}
  loss: {kind: difference, eval: loss, at: window, margin: 0.05}
  plain-answers: {kind: difference, eval: plain-answers, at: dpo, margin: 0.05}
