name: ceiling-paper
description: >-
  The ceiling study at the paper's scale: models of 0.6B, 1.3B and 5B on 88B tokens of FineWeb-Edu, filtered to
  grade 5, at random or not at all, then SFT and GRPO, scored on MathCAMPS. Needs a cluster, the Hub and a fitted filter.
# Make the filter with `forklab curate label` and `forklab curate fit`, then: --set data.web.filter=FOLDER
# The shapes, the tokenizer, the post-training data and all learning rates and batch sizes are our choice.
base:
  init: {architecture: llama, layers: 24, width: 2048, heads: 16, mlp: 5632, context: 2048, tie_embeddings: true}
  tokenizer: {data: sample, vocab_size: 32768}
seeds: [0, 1, 2]
resources: {gpus: 8, cpus: 64, memory_gb: 512, minutes: 720, offline: true}  # for GPUs of 80 GB
keep: final

data:
  # All arms go through the same random blocks until they have 88B tokens, so the filtered ones read further.
  web: {hub: HuggingFaceFW/fineweb-edu, tokens: 1.3T, filter: k5-filter, sample: once}
  sample: {hub: HuggingFaceFW/fineweb-edu, subset: sample-10BT, tokens: 10B, sample: once}
  within: {generator: problems, rows: 100k, options: {task: &within {kind: graded, grades: K-5}, explanations: 1}}
  beyond: {generator: problems, rows: 100k, options: {task: &beyond {kind: graded, grades: 6-8}, explanations: 1}}
  all: {generator: problems, rows: 100k, options: {task: &all {kind: graded, grades: K-8}, explanations: 1}}
  camps-within: &camps
    url: https://raw.githubusercontent.com/gpoesia/mathcamps/46593eb08001e0aa084a0a839195ce0a4615a45b/problems/v1/mathcamps.json
    where: {type: original-problem}
    where_not:
      standard: &past-grade-5
        [6.EE.A.1, 6.EE.B.7, 6.NS.B.2, 6.NS.B.3, 7.NS.A.1-decimal, 7.NS.A.1-fraction, 7.NS.A.2,
         7.NS.A.3-decimal, 7.NS.A.3-fraction, 8.EE.A.2, 8.EE.C.7, 8.EE.C.8]
  camps-beyond: {<<: *camps, where: {type: original-problem, standard: *past-grade-5}, where_not: {}}
  unseen: {generator: problems, rows: 3k, options: {task: graded, split: test, explanations: 1}}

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
  sft-within: &sft  # Each branch makes one pass.
    {kind: sft, from: pretrain, data: within, steps: 780, batch_size: 128, lr: 2e-5, schedule: linear, warmup_steps: 24}
  grpo-within: &grpo {kind: grpo, task: *within, steps: 500, batch_size: 128, max_new_tokens: 256, lr: 1e-6}
  sft-beyond: {<<: *sft, data: beyond}
  grpo-beyond: {<<: *grpo, task: *beyond}
  sft-unfiltered: {<<: *sft, data: all}
  grpo-unfiltered: {<<: *grpo, task: *all}

arms:
  unfiltered: {data: {web: {filter: null}}}
  filtered: {}
  random: {data: {web: {filter: {at_random: true}}}}

sweep:
  size:
    0.6B: {base: {init: {layers: 28, width: 1280, heads: 10, mlp: 3456}}}
    1.3B: {}
    5B: {base: {init: {layers: 42, width: 3072, heads: 24, mlp: 8704}}}

evals:
  # Plain prompts before post-training, and chats after it.
  within-plain: &plain {kind: task, data: camps-within, prompt: plain, samples: 8, max_new_tokens: 256, after: pretrain}
  beyond-plain: {<<: *plain, data: camps-beyond}
  within: &chat
    {kind: task, data: camps-within, samples: 8, max_new_tokens: 256, after: [grpo-within, grpo-beyond, grpo-unfiltered]}
  beyond: {<<: *chat, data: camps-beyond}
  within-3-shot: &shots {<<: *plain, shots: 3, examples: *within, explanations: both}
  beyond-3-shot: {<<: *shots, data: camps-beyond, examples: *beyond}
  many-tries: {<<: *chat, data: camps-beyond, problems: 300, samples: 1024}
  loss: {kind: loss, data: unseen, group: grade, after: pretrain, role: cost}

contrasts:
  after-unfiltered: {kind: difference, eval: beyond, at: grpo-unfiltered}
  # What was dropped, apart from how much.
  against-random: {kind: difference, eval: beyond, at: grpo-unfiltered, arm: filtered, against: random}
  after-beyond: {kind: difference, eval: beyond, at: grpo-beyond}
  after-within: {kind: difference, eval: beyond, at: grpo-within}
  pretrained: {kind: difference, eval: beyond-plain, at: pretrain}
  in-scope: {kind: difference, eval: within-plain, at: pretrain}
  many-tries: {kind: difference, eval: many-tries, metric: pass@1024, at: grpo-beyond}
  with-size: {kind: trend, eval: beyond, at: grpo-beyond, over: size}
