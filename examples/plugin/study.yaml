# Install the plugin first, with: pip install ./examples/plugin
name: focal
description: Does the focal loss change how long a tiny model's replies are?
base:
  init: {layers: 1, width: 32, heads: 2, context: 128}
  tokenizer: {vocab_size: 512}
seeds: [0, 1, 2, 3, 4]
precision: fp32

data:
  chats: {generator: village, rows: 1k, options: {part: chats}}
  asks: {generator: village, rows: 40, options: {part: plain}}

stages:
  tune: {kind: focal, data: chats, steps: 60, batch_size: 16, lr: 1e-2}

arms:
  plain: {tune: {gamma: 0}}
  focal: {}

evals:
  length: {kind: reply_length, data: asks, max_new_tokens: 24}

contrasts:
  longer: {kind: difference, eval: length, at: tune}
