name: ceiling-budget-paper
description: >-
  The 1.3B twins of ceiling-paper with 1, 10 and 100 times the post-training on unfiltered data, of which 10 is that
  study's own. Does enough of it break through? Needs a cluster, the Hub and a fitted filter.
# Make the filter with `forklab curate label` and `forklab curate fit`, then: --set data.web.filter=FOLDER
# All but the sweep is as in `ceiling-paper`, so that a shared store computes their common nodes once.
base:
  init: {architecture: llama, layers: 24, width: 2048, heads: 16, mlp: 5632, context: 2048, tie_embeddings: true}
  tokenizer: {data: sample, vocab_size: 32768}
seeds: [0, 1, 2]
resources: {gpus: 8, cpus: 64, memory_gb: 512, minutes: 720, offline: true}  # for GPUs of 80 GB
keep: final

data:
  # Both arms go through the same random blocks until they have 88B tokens, so the filtered one reads further.
  web: {hub: HuggingFaceFW/fineweb-edu, tokens: 1.3T, filter: k5-filter, sample: once}
  sample: {hub: HuggingFaceFW/fineweb-edu, subset: sample-10BT, tokens: 10B, sample: once}
  all: {generator: problems, rows: 100k, options: {task: &all {kind: graded, grades: K-8}, explanations: 1}}
  camps-within: &camps
    url: https://raw.githubusercontent.com/gpoesia/mathcamps/46593eb08001e0aa084a0a839195ce0a4615a45b/problems/v1/mathcamps.json
    where: {type: original-problem}
    where_not:
      standard: &past-grade-5
        [6.EE.A.1, 6.EE.B.7, 6.NS.B.2, 6.NS.B.3, 7.NS.A.1-decimal, 7.NS.A.1-fraction, 7.NS.A.2,
         7.NS.A.3-decimal, 7.NS.A.3-fraction, 8.EE.A.2, 8.EE.C.7, 8.EE.C.8]
  camps-beyond: {<<: *camps, where: {type: original-problem, standard: *past-grade-5}, where_not: {}}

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
  sft-unfiltered: {kind: sft, data: all, steps: 780, batch_size: 128, lr: 2e-5, schedule: linear, warmup_steps: 24}
  grpo-unfiltered: {kind: grpo, task: *all, steps: 500, batch_size: 128, max_new_tokens: 256, lr: 1e-6}

arms:
  unfiltered: {data: {web: {filter: null}}}
  filtered: {}

sweep:
  budget:
    1: {sft-unfiltered: {steps: 78}, grpo-unfiltered: {steps: 50}}
    10: {}
    100: {data: {all: {rows: 1M}}, sft-unfiltered: {steps: 7800}, grpo-unfiltered: {steps: 5000}}

evals:
  within: &chat {kind: task, data: camps-within, samples: 8, max_new_tokens: 256, after: grpo-unfiltered}
  beyond: {<<: *chat, data: camps-beyond}

contrasts:
  closes: {kind: trend, eval: beyond, at: grpo-unfiltered, over: budget, primary: true}
  remains: {kind: difference, eval: beyond, at: grpo-unfiltered, arm: "filtered[budget=100]", primary: true}
  gap: {kind: difference, eval: beyond, at: grpo-unfiltered}
