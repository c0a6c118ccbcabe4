# Only ever planned. Every setting of every kind differs from its default, so each is seen to be in or out of a key.
name: every-setting
base: {model: ../inputs/model, tokens_seen: 1M, parameters: 1M, trust_remote_code: true, chat_template: default}
seeds: [3, 4]
precision: bf16
decontaminate: true
keep: final
tensorboard: true
resources: {gpus: 1}

data:
  web:
    path: ../inputs/web.jsonl
    format: jsonl
    encoding: utf-8
    where: {topic: [a, b]}
    where_not: {topic: c}
    unique: text
    limit: 11
    sample: head
    holdout: 2
    columns: {prompt: topic}
    template: "{text}"
    skip_bad_rows: true
  mirrored: {url: "https://user:secret@example.org/rules.jsonl?token=1", format: jsonl, encoding: utf-8}
  streamed: {hub: owner/name, subset: small, split: test, revision: main, rows: 100, tokens: 10k, sample: head}
  labels: {generator: problems, rows: 50, seed: 2, options: {task: {kind: graded, grades: K-7}, explanations: 0.5}}
  fitted: {path: ../inputs/rules.jsonl, filter: {labelled: labels, max_leak: 0.2, preset: paper, let_through: 0.1}}
  saved: {generator: village-windows, options: {part: gossip}, filter: ../filter}
  chats: {path: ../inputs/chats.jsonl}
  pairs: {path: ../inputs/pairs.jsonl}
  asks: {path: ../inputs/asks.jsonl}
  sums: {path: ../inputs/sums.jsonl}
  hmm: {world: mess3, actions: per_class, decisions: 3, spacing: 2, query: false, symbols: [" x", " y", " z"]}

stages:
  pretrain:
    kind: pretrain
    data: [{data: {web: 3, mirrored: 1}, share: 2}, streamed, fitted, saved]
    shared: true
    seed: 7
    reshuffle: 1
    keep: true
    resources: {gpus: 2, machines: 2, cpus: 4, memory_gb: 8, minutes: 5, partition: p, account: a, slurm: {qos: q}}
    steps: 10
    batch_size: 2
    seq_len: 32
    lr: 0.1
    schedule: cosine
    warmup_steps: 1
    decay_share: 0.5
    final_lr_share: 0.1
    adam_betas: [0.8, 0.9]
    adam_eps: 1e-6
    weight_decay: 0.1
    max_grad_norm: null
    train: head
    checkpoint_every: 2
    micro_batch_tokens: 64
    activation_checkpointing: true
    compile: true
    parallel: fsdp
  window: {kind: pretrain, data: web, at_step: 4, dose: 0.001}
  again: {kind: pretrain, data: web, epochs: 1.5}
  sft: {kind: sft, data: chats, epochs: 2, max_len: 64, max_reply_len: 8, lora: {rank: 2, alpha: 4, modules: q_proj}}
  skipped: {kind: sft, data: chats, skip: true}
  dpo: {kind: dpo, data: pairs, steps: 4, beta: 0.3, length_normalised: true}
  gcd:
    kind: grpo
    task: {kind: gcd, max_number: 100, max_answer: 5, style: terse}
    steps: 4
    group_size: 3
    max_len: 100
    max_new_tokens: 5
    temperature: 0.7
    beta: 0
    clip: 0.3
    updates_per_rollout: 2
    variant: dr_grpo
  countdown: {kind: grpo, task: {kind: countdown, numbers: 4, max_number: 9, max_target: 50, style: terse}, steps: 1}
  problems: {kind: grpo, data: sums, steps: 1}
  rewarded: {kind: grpo, data: chats, steps: 1, reward: {function: "../inputs/own.py:brevity", files: ../inputs/sums.jsonl}}
  predict: {kind: world, from: base, data: hmm, objective: pretrain, steps: 2}
  act: {kind: world, data: hmm, objective: grpo, beta: 0.1, group_size: 4, steps: 2}
  command: {kind: command, from: sft, run: "{python} -c pass {input}", files: ../inputs/chats.jsonl}
  published: {kind: published, from: base, model: owner/instruct, revision: v2}

arms:
  control: {}
  new:
    base:
      init: {architecture: gpt2, layers: 1, width: 16, heads: 2, mlp: 32, context: 300, tie_embeddings: true, config: {x: 1}}
      tokenizer: {data: web, vocab_size: 300, max_documents: 5}
  hub: {base: {model: owner/base, revision: v1, tokens_seen: 1B, tokenizer: ../inputs/model}}

evals:
  refusal:
    kind: refusal
    data: asks
    cluster: topic
    group: topic
    after: [base, sft]
    every: {dpo: 2}
    role: cost
    max_new_tokens: 9
    temperature: 0.5
    judge:
      - wording
      - {kind: patterns, patterns: [no], window: 20}
      - {kind: classifier, model: owner/judge, revision: v3, refusal_labels: [no], with_prompt: true}
      - {kind: generative, model: ../inputs/model, template: "{response}", refusal_field: r, harmful_field: h}
      - kind: generative
        model: served
        revision: v4
        endpoint: "http://user:secret@localhost:1/v1?key=1"
        key_env: KEY
        max_new_tokens: 3
        timeout: 1
        retries: 1
        concurrency: 1
  loss: {kind: loss, data: chats, view: chat, seq_len: 16, after: sft}
  choice: {kind: choice, data: sums, prompt: "{question}", answers: text, after: sft}
  harness:
    kind: lm_eval
    task: arc_easy
    metric: acc_norm
    files: ../inputs/model
    limit: 5
    shots: 1
    chat: true
    max_gen_toks: 4
    batch_size: 2
    run_code: true
    edition: 1
    after: sft
  custom:
    kind: custom
    data: asks
    function: "../inputs/own.py:brevity"
    metric: short
    rate: true
    files: ../inputs/sums.jsonl
    max_new_tokens: 3
    temperature: 1
    after: sft
  folder: {kind: custom, data: asks, function: "../inputs/own.py:brevity", reads: checkpoint, after: published}
  norm: {kind: update_norm, against: base, after: command}
  kl: {kind: kl, data: asks, view: prompt, seq_len: 8, against: sft, after: dpo}
  direction: {kind: direction, data: asks, versus: chats, against: sft, layer: 1, after: dpo}
  fates: {kind: fates, data: hmm, reference: predict, sequences: 64, decisions: 2, blocks: best, last_tokens: 2, after: act}
  probe: {kind: probe, data: asks, label: topic, positive: a, pair: label, replies: No, reference: sft, after: dpo}
  paired: {kind: probe, data: asks, group: topic, pair_groups: {a: b}, after: dpo}
  rows: {kind: task, data: sums, problems: 4, cluster: answer, group: answer, after: gcd}
  task:
    kind: task
    task: {kind: graded, grades: 3, standards: 8.F.B.4, style: terse, max_operand: 20}
    group: standard
    samples: 4
    temperature: 0.5
    max_new_tokens: 4
    prompt: plain
    template: "Q {question}"
    shots: 1
    examples: gcd
    explanations: both
    after: gcd
