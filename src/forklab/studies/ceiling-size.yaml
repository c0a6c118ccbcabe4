name: ceiling-size
description: >-
  The pretraining of the ceiling study at three widths, each at its own best learning rate. Does a larger model make
  up for what the filter removed?
# All but the sweep is as in `ceiling`, so that a shared store computes their common nodes once.
base:
  init: {layers: 2, width: 64, heads: 4, context: 256}
  tokenizer: {data: labels, vocab_size: 288}
  # A chat reads just like a document of the corpus, so one eval serves before and after post-training.
  chat_template: >-
    {{ bos_token }}{% for m in messages %}{{ m.content if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}
seeds: [0, 1, 2]  # The first chooses the rates.
until: {max_seeds: 21, looks: [3, 6, 11, 21], minutes: 45}
precision: fp32

data:
  # The filter is fitted on this sample, and reads nothing but the text of the corpus.
  labels: &documents
    generator: problems
    rows: 4k
    seed: 1
    template: "{question} {answer}"
    options:
      task: &all
        {kind: graded, style: terse, max_operand: 20, standards: [1.OA.D.8, 2.NBT.B.5, 3.MD.D.8, 6.EE.B.7, 7.NS.A.1, 7.EE.B.4]}
  # Large enough that neither arm makes a second pass.
  corpus: {<<: *documents, rows: 240k, seed: 2, filter: {labelled: labels, max_leak: 0.01}}
  unseen:
    {<<: *documents, rows: 150, options: {task: &within {<<: *all, standards: [1.OA.D.8, 2.NBT.B.5, 3.MD.D.8]}, split: test}}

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

arms:  # A trend of the control is that of its own score, so here the filtered arm is the control.
  filtered: {}
  unfiltered: {data: {corpus: {filter: null}}}

sweep:
  base.init.width: [32, 64, 96]
  pretrain.lr: [2e-3, 6e-3, 1.8e-2]

evals:
  beyond: &solved
    {kind: task, task: {<<: *all, standards: [6.EE.B.7, 7.NS.A.1, 7.EE.B.4]}, problems: 150, samples: 8}
  within: {<<: *solved, task: *within, problems: 100}
  loss: {kind: loss, data: unseen, role: cost}

contrasts:
  # Over the sweep's threefold width, a slope of 10 points per tenfold is about `ceiling`'s margin of 5.
  in-scope: &slope
    kind: trend
    eval: within
    at: pretrain
    over: width
    scale: log
    arm: filtered
    tune: {over: lr, seeds: 1, by: loss}
    margin: 0.1
    primary: true
  beyond: {<<: *slope, eval: beyond}
  closes: {<<: *slope, eval: beyond, against: unfiltered}
