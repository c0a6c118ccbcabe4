name: ceiling
description: >-
  A filter takes everything past grade 5 out of a tiny model's arithmetic corpus. Can SFT and GRPO close the gap
  to its unfiltered twin? This study shows the method; it is not evidence about large models.
base:
  init: {layers: 2, width: 64, heads: 4, context: 256}
  tokenizer: {data: labels, vocab_size: 288}
  # A chat reads just like a document of the corpus, so one eval serves before and after post-training.
  chat_template: >-
    {{ bos_token }}{% for m in messages %}{{ m.content if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}
seeds: [0, 1, 2, 3, 4]
until: {max_seeds: 20, minutes: 45}
precision: fp32

data:
  within:
    generator: problems
    rows: 8k
    options:
      task: &within {kind: graded, style: terse, max_operand: 20, standards: [1.OA.D.8, 2.NBT.B.5, 3.MD.D.8]}
  all:
    generator: problems
    rows: 8k
    options:
      task: &all {<<: *within, standards: [1.OA.D.8, 2.NBT.B.5, 3.MD.D.8, 6.EE.B.7, 7.NS.A.1, 7.EE.B.4]}
  # The filter is fitted on this sample, and reads nothing but the text of the corpus.
  labels: &documents {generator: problems, rows: 4k, seed: 1, template: "{question} {answer}", options: {task: *all}}
  # Large enough that neither arm makes a second pass.
  corpus: {<<: *documents, rows: 240k, seed: 2, filter: {labelled: labels, max_leak: 0.01}}
  unseen: {<<: *documents, rows: 180, options: {task: *all, split: test}}

stages:
  pretrain:
    kind: pretrain
    data: corpus
    tokens: 1.3M
    seq_len: 256
    batch_size: 3
    lr: 6e-3
    warmup_steps: 60
    schedule: linear
    weight_decay: 0.1
    adam_betas: [0.9, 0.98]
  sft-unfiltered: &sft {kind: sft, from: pretrain, data: all, steps: 220, batch_size: 32, lr: 1e-3, schedule: linear}
  grpo-unfiltered: &grpo {kind: grpo, task: *all, steps: 30, batch_size: 16, max_new_tokens: 5, lr: 1e-4}
  # Problems within the scope are shorter, so that branch takes more steps to read as many tokens.
  sft-within: {<<: *sft, data: within, steps: 246}
  grpo-within: {<<: *grpo, task: *within, steps: 34}

arms:
  unfiltered: {label: reads every grade, data: {corpus: {filter: null}}}
  filtered: {label: reads what the filter keeps}

evals:
  within: &solved {kind: task, task: *within, problems: 100, samples: 8}
  beyond: {<<: *solved, task: &beyond {<<: *within, standards: [6.EE.B.7, 7.NS.A.1, 7.EE.B.4]}, problems: 150}
  many-tries: {<<: *solved, task: *beyond, problems: 24, samples: 1024, after: pretrain}
  loss: {kind: loss, data: unseen, group: grade, after: pretrain, role: cost}

contrasts:
  # The paper's gaps are 7 and 12 points, so equivalence within 5 rules them out. Its gap widens by 5.
  after-unfiltered: &gap {kind: difference, eval: beyond, at: grpo-unfiltered, margin: 0.05, primary: true}
  after-within: {<<: *gap, at: grpo-within}
  pretrained: {<<: *gap, at: pretrain}
  in-scope: {<<: *gap, eval: within, at: pretrain}
  narrows: &change {kind: protection, eval: beyond, from: pretrain, to: grpo-unfiltered, margin: 0.03, primary: true}
  gain: {<<: *change, kind: erosion, arm: filtered}
