# Each release was stopped during `dpo`, after it had saved four of the six steps.
name: half-finished
base:
  init: {layers: 1, width: 8, heads: 2, context: 64}
  tokenizer: {vocab_size: 258}
precision: fp32
data:
  chats: {path: ../inputs/chats.jsonl}
  pairs: {path: ../inputs/pairs.jsonl}
stages:
  sft: {kind: sft, data: chats, steps: 3, batch_size: 4, lr: 1e-2}
  dpo: {kind: dpo, data: pairs, steps: 6, batch_size: 2, lr: 1e-2, checkpoint_every: 2}
