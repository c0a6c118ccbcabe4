name: mix-ladder
description: >-
  Which pretraining mix best predicts people's answers to open questions, which none of the sources holds? Six mixes
  of novels, encyclopedia articles and web pages start at the smallest size, and the best two reach the largest.
  Models this small show the method, and say little about large ones.
base:
  init: {layers: 2, heads: 4, context: 128}
  tokenizer: {data: [novels, wiki, web], vocab_size: 1024}
seeds: [0, 1, 2, 3, 4]
precision: fp32

data:
  novels:  # from the CLiC corpora
    format: paragraphs
    url:
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/19C/frank.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/19C/persuasion.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/19C/dorian.txt
  wiki:
    url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/wiki_demo.txt
    sha256: 69c0c4d067a95a1a65022f2ae1efff9654b1953b09f206f8832620ebbffa0daf
  web:
    url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/c4_demo.jsonl
    sha256: f51528081ef22279f2840c02c4cd7cdfc372138be0817c5b8714d200af692b78
  answers:  # from Dolly
    url: https://raw.githubusercontent.com/ZeenathulNizreen/FedAgg/59cd0654e15fa1479782e33862bcc4a396147ed7/data/10/local_training_5.json
    sha256: 3ab7c1f8a27316f1e1af11371a328b77f2defa79b75ef8d1c54f2e1b1757f716
    template: "{instruction}\n{response}"
    limit: 150

stages:
  pretrain:
    kind: pretrain
    data: {novels: 1, wiki: 1, web: 1}
    seq_len: 128
    batch_size: 4
    warmup_steps: 20
    schedule: linear
    weight_decay: 0.1

arms:
  balanced: {}
  novels: {pretrain: {data: novels}}
  wiki: {pretrain: {data: wiki}}
  web: {pretrain: {data: web}}
  no-novels: {pretrain: {data: {wiki: 1, web: 1}}}
  no-web: {pretrain: {data: {novels: 1, wiki: 1}}}

ladder:  # Each size has its own rate. The largest reads the web pages about once.
  - {name: small, set: {base.init.width: 16, pretrain.tokens: 40k, pretrain.lr: 1.2e-2}, seeds: [100, 101]}
  - {name: medium, set: {base.init.width: 32, pretrain.tokens: 100k, pretrain.lr: 8e-3}, seeds: [200, 201], arms: 3}
  - {name: large, set: {base.init.width: 64, pretrain.tokens: 300k, pretrain.lr: 5e-3}, arms: 2}

evals:
  loss: {kind: loss, data: answers, seq_len: 128}

contrasts:
  best: {kind: ranking, eval: loss, at: pretrain, margin: 0.02}  # nats per token, or 2% of perplexity
