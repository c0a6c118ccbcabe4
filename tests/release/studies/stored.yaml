# Both releases ran this. 9b8152a gave corrected keys to nodes of many kinds in it.
name: stored
base:
  init: {layers: 1, width: 8, heads: 2, context: 64}
  tokenizer: {data: cells, vocab_size: 258}
precision: fp32
decontaminate: true

data:
  cells: {path: ../inputs/cells.csv}
  labels: {path: labels.csv}
  filtered: {path: labels.csv, filter: {labelled: labels, max_leak: 0.2}}
  streamed: {hub: owner/name, revision: "0123456789012345678901234567890123456789"}
  chats: {path: ../inputs/chats.jsonl}
  pairs: {path: ../inputs/pairs.jsonl}
  sums: {path: ../inputs/sums.jsonl}

stages:
  pretrain: {kind: pretrain, data: {cells: 1, filtered: 1}, steps: 2, seq_len: 16, batch_size: 2, lr: 1e-2}
  sft: {kind: sft, data: {chats: 1, streamed: 1}, steps: 3, batch_size: 4, lr: 1e-2}
  grpo: {kind: grpo, data: sums, steps: 1, batch_size: 2, group_size: 2, max_new_tokens: 2}
  dpo: {kind: dpo, from: sft, data: pairs, steps: 6, batch_size: 2, lr: 1e-2, checkpoint_every: 2}

evals:
  refusal: {kind: refusal, data: chats, max_new_tokens: 4, every: {dpo: 5}, after: sft}
  loss: {kind: loss, data: cells, after: [pretrain, dpo]}
  chat-loss: {kind: loss, data: chats, view: chat, after: sft}
  task: {kind: task, data: sums, max_new_tokens: 2, after: grpo}
