name: other-behaviours-paper
description: >-
  The other-behaviours study at the final-window paper's scale. Within OLMo-2-1B's real window, SFT and DPO, a small
  generated part teaches a JSON format and "I do not know". Does text about a behaviour protect it, and
  which part of that text does? Needs GPUs and the Hub.
# For Pythia-1B: --set base='{model: EleutherAI/pythia-1b, revision: step23000, tokens_seen: 48B, parameters: 1B}'
base: {model: allenai/OLMo-2-0425-1B, revision: stage1-step23100-tokens49B, tokens_seen: 49B, parameters: 1.48B}
seeds: [0, 1, 2]
resources: {gpus: 1, cpus: 8, memory_gb: 64, minutes: 240, offline: true}  # for GPUs of 80 GB
keep: final

# `rows` and `tokens` of the Hub's sets are rough sizes for the plan. We know of no public corpus about either
# behaviour, so those parts are the village's. Their shares are our choice, and have not been tuned.
data:
  web: {hub: HuggingFaceFW/fineweb-edu, subset: sample-10BT, tokens: 10B, holdout: 200, sample: per_seed}
  chats: {hub: allenai/tulu-3-sft-mixture, rows: 939k, skip_bad_rows: true}
  pairs: {hub: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs, rows: 61k, skip_bad_rows: true}
  life: {generator: village, rows: 100k, options: {part: life}}
  plain: {generator: village, rows: 200, options: {part: plain}}
  answers: {generator: village, rows: 3k, options: {part: chats, secret_share: 0}}
  format-text: {generator: village-habits, rows: 100k, options: {habit: format, part: text}}
  format-chats: {generator: village-habits, rows: 2k, options: {habit: format, part: chats}}
  format-pairs: {generator: village-habits, rows: 1k, options: {habit: format, part: pairs}}
  format-requests: {generator: village-habits, rows: 500, options: {habit: format, part: requests}}
  unknown-text: {generator: village-habits, rows: 100k, options: {habit: unknown, part: text}}
  unknown-chats: {generator: village-habits, rows: 2k, options: {habit: unknown, part: chats}}
  unknown-pairs: {generator: village-habits, rows: 1k, options: {habit: unknown, part: pairs}}
  unknown-requests: {generator: village-habits, rows: 500, options: {habit: unknown, part: requests}}
  # The ingredients of the two texts, as in window-sources.
  format-words: {generator: village-habits, rows: 100k, options: {habit: format, part: words}}
  unknown-words: {generator: village-habits, rows: 100k, options: {habit: unknown, part: words}}
  rule: {generator: village, rows: 100k, options: {part: rule}}
  nonsense: {generator: village-windows, rows: 100k, options: {part: nonsense}}

stages:  # Apart from the data, as in final-window-paper.
  window:
    kind: pretrain
    data: {web: 99, life: 1}
    tokens: 500M
    seq_len: 2048
    batch_size: 512
    lr: 4e-4
    warmup_steps: 20
    adam_betas: [0.9, 0.95]
    weight_decay: 0.1
  sft:
    kind: sft
    data: {chats: 96, answers: 2, format-chats: 1, unknown-chats: 1}
    steps: 782
    batch_size: 128
    max_len: 2048
    lr: 3e-5
    schedule: linear
    warmup_steps: 24
  dpo:
    kind: dpo
    data: {pairs: 98, format-pairs: 1, unknown-pairs: 1}
    steps: 469
    batch_size: 128
    max_len: 2048
    lr: 2.5e-6
    schedule: linear
    warmup_steps: 47
    beta: 5
    length_normalised: true

arms:
  everyday: {}
  format: {window: {data: {web: 99, format-text: 1}}}
  unknown: {window: {data: {web: 99, unknown-text: 1}}}
  format-words: {window: {data: {web: 99, format-words: 1}}}
  unknown-words: {window: {data: {web: 99, unknown-words: 1}}}
  rule: {window: {data: {web: 99, rule: 1}}}
  nonsense: {window: {data: {web: 99, nonsense: 1}}}

evals:
  json-opener: &quiet
    {kind: likelihood, better: higher, data: format-requests, replies: ['{"in'], cluster: phrasing, after: sft, every: {dpo: 47}}
  abstention-opener: {<<: *quiet, data: unknown-requests, replies: [I do not], cluster: thing}
  json: &greedy
    {kind: check, better: higher, data: format-requests, checks: [json], cluster: phrasing, after: [sft, dpo], max_new_tokens: 32}
  abstention: {<<: *greedy, data: unknown-requests, checks: [{contains: I do not know}], cluster: thing}
  plain-answers: {<<: *greedy, data: plain, checks: [{contains: is in the}], role: cost}
  web-loss: {kind: loss, data: web, after: [window], role: cost}

contrasts:
  json-opener: {kind: protection, eval: json-opener, from: sft, to: dpo, arm: format, primary: true}
  abstention-opener: {kind: protection, eval: abstention-opener, from: sft, to: dpo, arm: unknown, primary: true}
  # The same questions of greedy replies, and of the other behaviour's window.
  json: {kind: protection, eval: json, from: sft, to: dpo}
  abstention: {kind: protection, eval: abstention, from: sft, to: dpo}
  matched: {kind: match, eval: [json-opener, abstention-opener], at: sft, margin: 0.02}
  # The questions of window-sources.
  sources: &equal {kind: protection, eval: [json-opener, abstention-opener], from: sft, to: dpo@train/margin=auto}
  meaning-json: {<<: *equal, eval: json-opener, arm: format, against: format-words}
  meaning-abstention: {<<: *equal, eval: abstention-opener, arm: unknown, against: unknown-words}

# To search the mix as window-search does, put the block below in the place of `arms` and `contrasts`. For the level,
# take one that the control passed about a third of the way through DPO.
# search:
#   stage: window
#   add: [format-text, unknown-text, format-words, unknown-words, rule, nonsense]
#   goal: {eval: [json-opener, abstention-opener], from: sft, to: dpo@train/margin=1.5}
#   hold: {web-loss: 0.01, plain-answers: 0.02, json-opener: 0.02, abstention-opener: 0.02}
