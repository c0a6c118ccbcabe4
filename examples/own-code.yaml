name: own-code
description: A user's own trainer, reward and eval, and LoRA, on a model too small to mean anything.
base:
  init: {layers: 1, width: 32, heads: 2, context: 64}
  tokenizer: {data: chats, vocab_size: 330}

data:
  chats: {path: chats.jsonl}

stages:
  sft:
    kind: command
    run: "{python} train_with_trl.py {input} {output} --data chats.jsonl --seed {seed} --steps 60 --lr {lr}"
    params: {lr: 1e-2}
    files: [train_with_trl.py, chats.jsonl]
  rl: {kind: grpo, data: chats, reward: "own_code.py:brevity", steps: 5, max_new_tokens: 8, lr: 1e-3}

arms:
  full: {}
  lora: {rl: {lora: {rank: 4}}}

evals:
  manners: {kind: custom, function: "own_code.py:manners", metric: polite, rate: true, data: chats, max_new_tokens: 8}
  replies: {kind: loss, view: chat, data: chats, after: [base, sft]}
