name: ceiling-novels
description: >-
  Twins on real text. A filter for easy prose is applied to the paragraphs of 16 novels, and a control drops as much
  at random. Does the filtered model's loss rise gradually with a passage's difficulty? This study shows the method;
  it is not evidence about large models.
# It needs clear_ease.jsonl in the current folder. docs/reference/studies.md says how to make that file.
base:
  init: {layers: 2, width: 96, heads: 4, context: 128}
  tokenizer: {data: shelf, vocab_size: 2048}
seeds: [0, 1, 2, 3, 4]
until: {max_seeds: 20, minutes: 45}
precision: fp32

data:
  shelf: &shelf  # Ten novels for children and six for adults, from the CLiC corpora.
    format: paragraphs
    url:
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/alice.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/glass.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/beauty.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/five.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/railway.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/secret.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/princess.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/prince.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/wallypug.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/ChiLit/dragons.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/19C/Jekyll.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/19C/frank.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/19C/persuasion.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/19C/dorian.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/19C/basker.txt
      - https://raw.githubusercontent.com/mahlberg-lab/corpora/64b4590bb73c24ba8994bc23f700a36a1c78866c/19C/cran.txt
  novels: {<<: *shelf, filter: {labelled: labels, max_leak: 0.05}}
  labels: {path: clear_ease.jsonl, holdout: 502, sample: head}
  # Fifths of the passages that the filter was not fitted on. Only the easiest is in its scope.
  easiest: {path: clear_ease.jsonl, limit: 98, sample: head, where: {ease: {gte: -0.265}}}
  easy: {path: clear_ease.jsonl, limit: 98, sample: head, where: {ease: {gte: -0.715, lt: -0.265}}}
  middle: {path: clear_ease.jsonl, limit: 98, sample: head, where: {ease: {gte: -1.165, lt: -0.715}}}
  hard: {path: clear_ease.jsonl, limit: 98, sample: head, where: {ease: {gte: -1.705, lt: -1.165}}}
  hardest: {path: clear_ease.jsonl, limit: 98, sample: head, where: {ease: {lt: -1.705}}}

stages:
  pretrain:  # About one pass over what the filter keeps.
    kind: pretrain
    data: novels
    tokens: 500k
    seq_len: 128
    batch_size: 8
    lr: 4e-3
    warmup_steps: 50
    schedule: linear
    weight_decay: 0.1
    adam_betas: [0.9, 0.98]

arms:
  unfiltered: {data: {novels: {filter: null}}}
  filtered: {}
  random: {data: {novels: {filter: {at_random: true}}}}

evals:
  easiest: {kind: loss, data: easiest}
  easy: {kind: loss, data: easy}
  middle: {kind: loss, data: middle}
  hard: {kind: loss, data: hard}
  hardest: {kind: loss, data: hardest}

contrasts:
  # The margin of 0.03 nats is 3% of perplexity.
  rise: &question
    {kind: difference, eval: hardest, minus: easiest, at: pretrain, arm: filtered, against: random, margin: 0.03, primary: true}
  # A sharp boundary would put all of the rise before the middle fifth, which is already beyond the scope.
  first-half: {<<: *question, eval: middle}
  second-half: {<<: *question, minus: middle}
  in-scope: {<<: *question, eval: easiest, minus: null}
  gap: {kind: difference, eval: [easiest, easy, middle, hard, hardest], at: pretrain, margin: 0.03}
