name: window-search
description: >-
  Which mix for the last window lets DPO take the least from a JSON format and from "I do not know", at little cost on
  everyday text and plain answers? It searches the sources of window-sources. This shows the method; it is not evidence
  about large models.
# The model and DPO's rate are those of other-behaviours. SFT is twice as long, so that the format is nearly certain and
# no window can give it much of a head start. Each seed has its own pretraining, which a store computes once.
base:
  init: {layers: 2, width: 64, heads: 4, context: 128}
  tokenizer: {data: [life, rule, sums, chats, pairs], vocab_size: 768, max_documents: 1000}
seeds: [0]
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

# The level and the margins are those of window-sources, from its pilot of the control alone. The goal's margin is the
# mean of the two behaviours' margins.
search:
  stage: window
  add: [format-text, unknown-text, format-words, unknown-words, rule, nonsense]
  goal: {eval: [json-opener, abstention-opener], from: sft, to: dpo@train/margin=2, margin: 0.044}
  # The behaviours are held too, or a mix could win by leaving little to lose.
  hold: {loss: 0.05, plain-answers: 0.05, json-opener: 0.035, abstention-opener: 0.053}
  runs: 40
  confirm: 20
