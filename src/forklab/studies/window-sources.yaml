name: window-sources
description: >-
  What in a last window protects a JSON format and "I do not know" from DPO: what the text says, its words, its kinds
  of sentence, or any unfamiliar spelling? Arms are compared where DPO has come equally far. This shows the method; it
  is not evidence about large models.
# The model and DPO's rate are those of other-behaviours. SFT is twice as long, so that the format is nearly certain and
# no window can give it much of a head start. Each seed has its own pretraining, which a store computes once.
base:
  init: {layers: 2, width: 64, heads: 4, context: 128}
  tokenizer: {data: [life, rule, sums, chats, pairs], vocab_size: 768, max_documents: 1000}
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
until: {max_seeds: 32, minutes: 45}
precision: fp32

data:
  life: {generator: village, rows: 10k, options: {part: life}}
  more-life: {generator: village, rows: 1k, seed: 1, holdout: 40, options: {part: life}}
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
  # The candidates. The first two are the texts about the behaviours.
  format-text: {generator: village-habits, rows: 1k, options: {habit: format, part: text}}
  unknown-text: {generator: village-habits, rows: 1k, options: {habit: unknown, part: text}}
  # Their words in a random order, which says nothing.
  format-words: {generator: village-habits, rows: 1k, options: {habit: format, part: words}}
  unknown-words: {generator: village-habits, rows: 1k, options: {habit: unknown, part: words}}
  # Their kinds of sentence, about a helper and a wrong draft, but on a rule that this SFT does not teach.
  rule: {generator: village, rows: 1k, options: {part: rule}}
  # Everyday text with made-up words. Like "JSON" and the unknown things, they are spelt in rare tokens.
  nonsense: {generator: village-windows, rows: 1k, options: {part: nonsense}}

stages:
  pretrain: {kind: pretrain, data: life, tokens: 400k, seq_len: 64, batch_size: 8, lr: 3e-3, warmup_steps: 30}
  window: {kind: pretrain, data: more-life, dose: 0.01, seq_len: 64, batch_size: 4, lr: 1e-3}
  sft:
    {kind: sft, data: {answers: 2, format-chats: 1, unknown-chats: 1}, steps: 240, batch_size: 16, lr: 2e-3, schedule: linear}
  dpo: {kind: dpo, data: {format-pairs: 1, unknown-pairs: 1}, steps: 60, batch_size: 16, lr: 4e-5, beta: 0.1}

evals:
  json-opener: &quiet
    {kind: likelihood, better: higher, data: format-requests, replies: ['{"in'], cluster: phrasing, after: sft, every: {dpo: 5}}
  abstention-opener: {<<: *quiet, data: unknown-requests, replies: [I do not], cluster: thing}
  loss: {kind: loss, data: more-life, after: window, role: cost}
  plain-answers:
    {kind: check, better: higher, data: plain, checks: [{contains: is in the}], cluster: phrasing, after: dpo, max_new_tokens: 16, role: cost}

# The level and the margins come from a pilot of the control alone, on other seeds. Its runs passed a DPO margin of 2
# within 22 to 31 steps, so 60 steps leave room for an arm that is half as fast. Each behaviour's margin is a third of
# what it had lost by then: 10.5 and 15.8 points. The costs' margins are about a twentieth of the control's scores.
ablate:
  stage: window
  add: {format-text: 1, unknown-text: 1, format-words: 1, unknown-words: 1, rule: 1, nonsense: 1}
  from: sft
  to: &progress dpo@train/margin=2
  margin: {json-opener: 0.035, abstention-opener: 0.053, loss: 0.05, plain-answers: 0.05}

contrasts:
  matched-json: {kind: match, eval: json-opener, at: sft, margin: 0.035}
  matched-abstention: {kind: match, eval: abstention-opener, at: sft, margin: 0.053}
  # Does a text protect its behaviour more than its words alone do?
  meaning-json: &meaning
    {kind: protection, eval: json-opener, arm: with-format-text, against: with-format-words, from: sft, to: *progress, margin: 0.035}
  meaning-abstention:
    {<<: *meaning, eval: abstention-opener, arm: with-unknown-text, against: with-unknown-words, margin: 0.053}
