name: ceiling-leak
description: >-
  The ceiling study with 0, 0.1%, 1% and 10% of the dropped documents let back in. How good must a filter be?
# With no leak, the pretrainings are those of `ceiling`, so a shared store computes them once.
base:
  init: {layers: 2, width: 64, heads: 4, context: 256}
  tokenizer: {data: labels, vocab_size: 288}
  # A chat reads just like a document of the corpus, so one eval serves before and after post-training.
  chat_template: >-
    {{ bos_token }}{% for m in messages %}{{ m.content if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}
seeds: [0, 1, 2, 3, 4]
precision: fp32

data:
  beyond:
    generator: problems
    rows: 8k
    options:
      task: &beyond {kind: graded, style: terse, max_operand: 20, standards: [6.EE.B.7, 7.NS.A.1, 7.EE.B.4]}
  # The filter is fitted on this sample, and reads nothing but the text of the corpus.
  labels: &documents
    generator: problems
    rows: 4k
    seed: 1
    template: "{question} {answer}"
    options:
      task: &all {<<: *beyond, standards: [1.OA.D.8, 2.NBT.B.5, 3.MD.D.8, 6.EE.B.7, 7.NS.A.1, 7.EE.B.4]}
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
  sft-beyond: {kind: sft, data: beyond, steps: 200, batch_size: 32, lr: 1e-3, schedule: linear}
  grpo-beyond: {kind: grpo, task: *beyond, steps: 30, batch_size: 16, max_new_tokens: 5, lr: 1e-4}

arms:
  unfiltered: {data: {corpus: {filter: null}}}
  filtered: {}

sweep:
  leak:
    0%: {}
    0.1%: {data: {corpus: {filter: {let_through: 0.001}}}}
    1%: {data: {corpus: {filter: {let_through: 0.01}}}}
    10%: {data: {corpus: {filter: {let_through: 0.1}}}}

evals:
  beyond: {kind: task, task: *beyond, problems: 150, samples: 8}
  within: {kind: task, task: {<<: *beyond, standards: [1.OA.D.8, 2.NBT.B.5, 3.MD.D.8]}, problems: 100, samples: 8}

contrasts:
  closes: {kind: trend, eval: beyond, at: grpo-beyond, over: leak}
  gap: {kind: difference, eval: beyond, at: grpo-beyond}
