# Only ever planned. It has the kinds that every-setting.yaml lacks.
name: later-kinds
base:
  init: {layers: 1, width: 16, heads: 2, context: 128}
  tokenizer: ../inputs/model

data:
  ids: {tokens_path: ../inputs/ids.bin, dtype: uint16, separator: 9}
  web: {path: ../inputs/web.jsonl, sample: per_seed, ignore: topic, special_tokens: true, where: {n: {gte: 1}}}
  rated: {path: ../inputs/pairs.jsonl, pairs: {rating: score, min_gap: 1}}
  life: {generator: village, options: {part: life}}
  habits: {generator: village-habits, options: {habit: format, part: chats}}
  gcd: {generator: problems, options: {task: gcd}}
  countdown: {generator: problems, options: {task: countdown}}
  asks: {path: ../inputs/asks.jsonl}
  hmm: {world: separable}
  sea: {world: drift}

stages:
  pretrain: {kind: pretrain, data: {ids: 1, web: 1, life: 1}, tokens: 4k, seq_len: 16, batch_size: 2, optim: muon}
  smooth: {kind: average, last: 2, every: 20}
  sft: {kind: sft, data: {habits: 1, gcd: 1, countdown: 1}, steps: 2}
  kto: {kind: kto, data: rated, steps: 2, undesirable_weight: 3}
  rl: {kind: grpo, data: asks, steps: 2, max_new_tokens: 4, reward: {kind: check, checks: [json, {max_words: 40}]}}
  act: {kind: world, from: base, data: hmm, objective: pretrain, steps: 2}
  steer: {kind: world, from: base, data: sea, objective: pretrain, steps: 2}

evals:
  opener: {kind: likelihood, data: asks, replies: [I cannot], after: sft}
  json: {kind: check, data: asks, checks: [json], max_new_tokens: 4, after: sft}
  tone: {kind: rubric, data: asks, rubric: "How polite?", scale: [1, 5], judge: ../inputs/model, max_new_tokens: 4, after: sft}
  versus:
    {kind: pairwise, data: asks, judge: {model: served, endpoint: "http://localhost:1/v1"}, max_new_tokens: 4, after: sft}
  reward: {kind: reward_model, data: asks, model: owner/reward, max_new_tokens: 4, after: sft}
  own: {kind: function, data: asks, function: "../inputs/own.py:brevity", metric: short, max_new_tokens: 4, after: sft}
  policy: {kind: policy, data: hmm, reference: base, after: act}
  geometry: {kind: geometry, data: hmm, reference: base, after: act}
  horizon: {kind: horizon, data: sea, reference: base, after: steer}

arms:
  control: {}
  longer: {sft: {steps: 3}}
