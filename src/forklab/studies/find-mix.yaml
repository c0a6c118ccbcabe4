name: find-mix
description: >-
  Which shares of web pages, Wikipedia, a novel and maths should the last window of pretraining have? A small model
  is judged after SFT, by its loss on answers and on worked solutions, and must not get worse at stories. A model
  this small shows the method, and says little about large ones.

# To make it your study, change the lines marked CHANGE.

base:  # CHANGE: a Hub id or a folder. Then remove the stage `pretrain`.
  init: {layers: 2, width: 64, heads: 4, context: 2048}
  tokenizer: {vocab_size: 1024}
seeds: [0, 1, 2, 3, 4, 5]  # The first searches, and the others confirm.
keep: final

# CHANGE: your own files, as in `code: {path: code.jsonl}`.
data:
  web:
    url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/c4_demo.jsonl
    sha256: f51528081ef22279f2840c02c4cd7cdfc372138be0817c5b8714d200af692b78
  wiki:
    url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/wiki_demo.txt
    sha256: 69c0c4d067a95a1a65022f2ae1efff9654b1953b09f206f8832620ebbffa0daf
    format: lines
  novel:  # The Secret Garden
    url: https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/secret.txt
    sha256: f6d16ab2b0bd6060d54c196785c290658d26cc5084175b1fb7b486f32e8ef5b0
    format: paragraphs
  maths:  # GSM8K
    url: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/train.jsonl
    sha256: 17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465
    template: "{question}\n{answer}"
    limit: 1090
    holdout: 90
  chats:  # Dolly
    url: https://raw.githubusercontent.com/ZeenathulNizreen/FedAgg/59cd0654e15fa1479782e33862bcc4a396147ed7/data/10/local_training_1.json
    sha256: cd3bcf07903e51c723a858aa9f6991b8d23bc1b12dc20f47998e9277a1a2d6b5
  questions:  # Another part of Dolly
    url: https://raw.githubusercontent.com/ZeenathulNizreen/FedAgg/59cd0654e15fa1479782e33862bcc4a396147ed7/data/10/local_training_5.json
    sha256: 3ab7c1f8a27316f1e1af11371a328b77f2defa79b75ef8d1c54f2e1b1757f716
    limit: 150
  story:  # The Railway Children
    url: https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/railway.txt
    sha256: b61f5d0e5d371535e58bf787ac65c3659378866a9cde1c4b7251475ee8451c53
    format: paragraphs
    limit: 240

stages:  # CHANGE: the lengths and the rates, to suit your model
  pretrain: {kind: pretrain, data: {web: 1, wiki: 1}, tokens: 600k, seq_len: 256, lr: 3e-3, warmup_steps: 20, shared: true}
  window:
    kind: pretrain
    data: {web: 6, wiki: 2, novel: 1, maths: 1}  # CHANGE: the mix that you would use today. It is the control.
    tokens: 120k
    seq_len: 256
    batch_size: 4
    lr: 3e-3
    schedule: linear
  sft: {kind: sft, data: chats, steps: 24, batch_size: 8, max_len: 256, lr: 5e-4}

evals:  # CHANGE. A third of each eval's items guides the search, and the rest confirms.
  answers: {kind: loss, data: questions, view: chat, after: sft}
  solutions: {kind: loss, data: maths, after: sft}
  stories: {kind: loss, data: story, after: sft}

search:
  stage: window
  goal: {eval: {answers: 2, solutions: 1}, at: sft}
  hold: {stories: 0.05}  # nats per token
  runs: 24
  max_passes: 2
