name: checkpoints
description: Runs from my own trainer, compared at every checkpoint.

# Your folders, relative to this file. Leave out any of {arm}, {seed} and {step} that their names lack.
# For revisions on the Hub, write "owner/model@step{step}".
checkpoints: "runs/{arm}-s{seed}/checkpoint-{step}"
# control: baseline

data:
  test: {path: test.jsonl}  # Held-out rows with a prompt and a completion.

evals:
  loss: {kind: loss, view: chat, data: test}

contrasts:
  at-the-end: {kind: difference, eval: loss, at: train}
  # early: {kind: difference, eval: loss, at: train@500}

# To see which checkpoint is best after more training, add its data above, and:
# stages:
#   sft: {kind: sft, data: chats, steps: 200}
# sweep:
#   sft.at_step: [500, 1000]
