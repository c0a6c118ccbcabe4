name: ceiling-budget
description: >-
  The ceiling study with 1, 10 and 100 times the post-training on unfiltered data, of which 10 is the ceiling study's
  own. Does enough of it break through?
# All but the sweep is as in `ceiling`, so that a shared store computes their common nodes once.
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
  all:
    generator: problems
    rows: 8k
    options:
      task: &all
        {kind: graded, style: terse, max_operand: 20, standards: [1.OA.D.8, 2.NBT.B.5, 3.MD.D.8, 6.EE.B.7, 7.NS.A.1, 7.EE.B.4]}
  # The filter is fitted on this sample, and reads nothing but the text of the corpus.
  labels: &documents {generator: problems, rows: 4k, seed: 1, template: "{question} {answer}", options: {task: *all}}
  # Large enough that neither arm makes a second pass.
  corpus: {<<: *documents, rows: 240k, seed: 2, filter: {labelled: labels, max_leak: 0.01}}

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
  sft-unfiltered: {kind: sft, data: all, steps: 220, batch_size: 32, lr: 1e-3, schedule: linear}
  grpo-unfiltered: {kind: grpo, task: *all, steps: 30, batch_size: 16, max_new_tokens: 5, lr: 1e-4}

arms:
  unfiltered: {data: {corpus: {filter: null}}}
  filtered: {}

sweep:
  budget:
    1: {sft-unfiltered: {steps: 22}, grpo-unfiltered: {steps: 3}}
    10: {}
    100: {sft-unfiltered: {steps: 2200}, grpo-unfiltered: {steps: 300}}

evals:
  beyond: &solved
    {kind: task, task: {<<: *all, standards: [6.EE.B.7, 7.NS.A.1, 7.EE.B.4]}, problems: 150, samples: 8}
  within: {<<: *solved, task: {<<: *all, standards: [1.OA.D.8, 2.NBT.B.5, 3.MD.D.8]}, problems: 100}

contrasts:
  # At a slope of 2.5 points, the gap would change by `ceiling`'s margin from one end of the sweep to the other.
  closes: {kind: trend, eval: beyond, at: grpo-unfiltered, over: budget, margin: 0.025, primary: true}
  remains: {kind: difference, eval: beyond, at: grpo-unfiltered, arm: "filtered[budget=100]", margin: 0.05, primary: true}
  gap: {kind: difference, eval: beyond, at: grpo-unfiltered}
