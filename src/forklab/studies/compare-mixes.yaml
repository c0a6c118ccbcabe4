name: compare-mixes
description: >-
  Which SFT mix is best? Pythia-14m trains on four mixes of three sources, for the same steps and tokens, and is
  tested on a fourth source that none of them holds. A model this small shows the method, and says little about
  large ones.

# To make it your study, change the lines marked CHANGE.

base: EleutherAI/pythia-14m  # CHANGE: a Hub id, or a folder
seeds: [0, 1, 2, 3, 4]
# until: {max_seeds: 40, minutes: 60}  # adds seeds until the first contrast is decided

# CHANGE: your own files, as in `support: {path: support.jsonl}`.
data:
  long:  # Alpaca, which is licensed for non-commercial use only
    url: https://raw.githubusercontent.com/hiyouga/LLaMA-Factory/ff6d4d12eeb035d6ce06805a5733dd7b29f2ac30/data/alpaca_en_demo.json
    sha256: bcc37c64db1a739a0789a1b81f251146fcf4459f903474bc9e3c21bbb5628318
  short:  # answers of one sentence
    url: https://raw.githubusercontent.com/rasbt/LLMs-from-scratch/28c65cdfbc3338e2e040016eea4b7fdf556e4d57/ch07/04_preference-tuning-with-dpo/instruction-data-with-preference.json
    sha256: 305315abf14f65fa42c01a0877572f832606571c2a7d49f152ac1d758b16756e
    columns: {completion: output}
  maths:  # GSM8K
    url: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/train.jsonl
    sha256: 17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465
    limit: 1000
  # Test on chats like those that the model will serve. Rows held out of a training source would favour the mix
  # that has most of it. These are open questions from Dolly, which other people wrote and answered.
  test: &dolly
    url: https://raw.githubusercontent.com/ZeenathulNizreen/FedAgg/59cd0654e15fa1479782e33862bcc4a396147ed7/data/10/local_training_5.json
    sha256: 3ab7c1f8a27316f1e1af11371a328b77f2defa79b75ef8d1c54f2e1b1757f716
    limit: 200
  prompts: {<<: *dolly, limit: 50}

stages:
  sft:
    kind: sft
    data: {long: 1, short: 1, maths: 1}  # CHANGE: the control's mix. The weights count rows.
    steps: 64  # CHANGE: the length and the rate, to suit your model
    lr: 1e-5
    batch_tokens: 512  # With `batch_size` instead, a mix of longer chats would get more tokens.
    max_len: 512  # CHANGE: this saves time on a CPU. Without it, chats run to the model's context.
    warmup_steps: 6
    schedule: linear

arms:  # CHANGE: a line for each mix. The first is the control.
  balanced: {label: equal parts}
  more-long: {label: mostly long answers, sft: {data: {long: 4, short: 1, maths: 1}}}
  more-short: {label: mostly one-sentence answers, sft: {data: {long: 1, short: 4, maths: 1}}}
  more-maths: {label: mostly maths, sft: {data: {long: 1, short: 1, maths: 4}}}

evals:
  loss: {kind: loss, label: loss on unseen chats, data: test, view: chat, after: [base, sft]}
  well-formed:
    kind: check
    label: share of well-formed replies
    better: higher
    data: prompts
    after: sft
    temperature: 1  # A model this small loops when it is greedy.
    max_new_tokens: 512
    checks:  # CHANGE: what a reply must do, such as [json] or [{max_words: 80}]
      - {regex: '[.!?]["'')]?$', name: ends_a_sentence}
      - {regex: '(?s)(\b\w+(?: \w+){3}\b).*\1', negate: true, name: no_repeated_phrase}

contrasts:  # CHANGE: each margin is the largest gap that would not matter to you. Fix it before you run.
  best: {kind: ranking, eval: loss, at: sft, margin: 0.02}  # nats per token, or 2% of perplexity
  best-formed: {kind: ranking, eval: well-formed, at: sft, margin: 0.05}
