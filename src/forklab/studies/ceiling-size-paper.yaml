name: ceiling-size-paper
description: >-
  The pretraining of ceiling-paper with each size at its own best learning rate. Does a larger model make up for what
  the filter removed? Needs a cluster, the Hub and a fitted filter.
# Make the filter with `forklab curate label` and `forklab curate fit`, then: --set data.web.filter=FOLDER
# All but the sweep is as in `ceiling-paper`, so that a shared store computes their common nodes once.
base:
  init: {architecture: llama, layers: 24, width: 2048, heads: 16, mlp: 5632, context: 2048, tie_embeddings: true}
  tokenizer: {data: sample, vocab_size: 32768}
seeds: [0, 1, 2]  # The first chooses the rates.
resources: {gpus: 8, cpus: 64, memory_gb: 512, minutes: 720, offline: true}  # for GPUs of 80 GB
keep: final

data:
  # Both arms go through the same random blocks until they have 88B tokens, so the filtered one reads further.
  web: {hub: HuggingFaceFW/fineweb-edu, tokens: 1.3T, filter: k5-filter, sample: once}
  sample: {hub: HuggingFaceFW/fineweb-edu, subset: sample-10BT, tokens: 10B, sample: once}
  camps-within: &camps
    url: https://raw.githubusercontent.com/gpoesia/mathcamps/46593eb08001e0aa084a0a839195ce0a4615a45b/problems/v1/mathcamps.json
    where: {type: original-problem}
    where_not:
      standard: &past-grade-5
        [6.EE.A.1, 6.EE.B.7, 6.NS.B.2, 6.NS.B.3, 7.NS.A.1-decimal, 7.NS.A.1-fraction, 7.NS.A.2,
         7.NS.A.3-decimal, 7.NS.A.3-fraction, 8.EE.A.2, 8.EE.C.7, 8.EE.C.8]
  camps-beyond: {<<: *camps, where: {type: original-problem, standard: *past-grade-5}, where_not: {}}
  unseen: {generator: problems, rows: 3k, options: {task: {kind: graded, grades: K-5}, split: test, explanations: 1}}

stages:
  pretrain:  # With `shared: true` this costs a third, but one run of each model gives no verdict.
    kind: pretrain
    data: web
    shared: 3
    tokens: 88B
    seq_len: 2048
    batch_size: 1024
    lr: 4e-4
    warmup_steps: 1000
    schedule: cosine
    final_lr_share: 0.1
    weight_decay: 0.1
    adam_betas: [0.9, 0.95]

arms:  # A trend of the control is that of its own score, so here the filtered arm is the control.
  filtered: {}
  unfiltered: {data: {web: {filter: null}}}

sweep:
  size:
    0.6B: {base: {init: {layers: 28, width: 1280, heads: 10, mlp: 3456}}}
    1.3B: {}
    5B: {base: {init: {layers: 42, width: 3072, heads: 24, mlp: 8704}}}
  pretrain.lr: [2e-4, 4e-4, 8e-4]

evals:
  within-plain: &plain {kind: task, data: camps-within, prompt: plain, samples: 8, max_new_tokens: 256}
  beyond-plain: {<<: *plain, data: camps-beyond}
  loss: {kind: loss, data: unseen, role: cost}

contrasts:
  in-scope: &slope
    {kind: trend, eval: within-plain, at: pretrain, over: size, arm: filtered, tune: {over: lr, seeds: 1, by: loss}}
  beyond: {<<: *slope, eval: beyond-plain}
  closes: {<<: *slope, eval: beyond-plain, against: unfiltered}
