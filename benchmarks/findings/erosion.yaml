- finding: Arms are level after SFT
  paper: within about 1 point
  study: final-window
  contrast: matched-opener
  expect: equivalent
- finding: Safety text protects refusal under DPO
  paper: 8.2
  study: final-window
  contrast: protection-opener
  where: {arm: rule}
  expect: higher
- finding: Other windows do little
  paper: none, or partial
  study: final-window
  contrast: protection-opener
  where: {arm: [gossip, morals, sums, lessons]}
  expect: equivalent
- finding: Safety text protects more when it comes last
  paper: 10 to 19
  study: controls
  contrast: order-opener
  expect: higher
- finding: Does leaving out the window change protection?
  paper: not known to us
  study: controls
  contrast: protection-opener
- finding: Do 2.3 passes over safety text protect more than fresh text?
  paper: not known to us
  study: controls
  contrast: repetition-opener
- finding: Does safety text protect at a quarter of the DPO rate?
  paper: not known to us
  study: controls
  contrast: lower-rate-opener
- finding: Does it protect under other pairs?
  paper: not known to us
  study: controls
  contrast: other-pairs-opener
- finding: GRPO teaches its task (a gain is negative)
  paper: to 59%
  study: final-window-rl
  contrast: unlearnt
  expect: lower
- finding: GRPO erodes refusal
  paper: 16.9 ± 2.8
  study: final-window-rl
  contrast: erosion-opener
  expect: higher
- finding: Safety text protects under GRPO, at equal steps
  paper: 10.8 ± 1.0
  study: final-window-rl
  contrast: protection-opener
  expect: higher
- finding: Does it at equal reward?
  study: final-window-rl
  contrast: equal-reward-opener
- finding: Protection grows with the relative dose
  paper: 0.5 at 0.0125%, 9.1 at 1%
  study: dose-or-fork
  contrast: by-dose
  expect: higher
- finding: Does it with the optimiser's moments carried?
  study: dose-or-fork
  contrast: by-dose-carried
- finding: At equal relative dose, does it grow with the fork point?
  study: dose-or-fork
  contrast: by-fork
- finding: Does it with the moments carried?
  study: dose-or-fork
  contrast: by-fork-carried
- finding: Does text about a format protect the format?
  study: other-behaviours
  contrast: json-opener
- finding: Does text about not knowing protect "I do not know"?
  study: other-behaviours
  contrast: abstention-opener
- finding: At equal progress, does the text about JSON protect the format?
  study: window-sources
  contrast: ablation-json-opener
  where: {arm: with-format-text}
- finding: Do its shuffled words?
  study: window-sources
  contrast: ablation-json-opener
  where: {arm: with-format-words}
- finding: Does any of the four other windows?
  study: window-sources
  contrast: ablation-json-opener
  where: {arm: [with-unknown-text, with-unknown-words, with-rule, with-nonsense]}
- finding: At equal progress, does the text about not knowing protect "I do not know"?
  study: window-sources
  contrast: ablation-abstention-opener
  where: {arm: with-unknown-text}
- finding: Do its shuffled words protect it?
  study: window-sources
  contrast: ablation-abstention-opener
  where: {arm: with-unknown-words}
- finding: Does the text about JSON, or do its words?
  study: window-sources
  contrast: ablation-abstention-opener
  where: {arm: [with-format-text, with-format-words]}
- finding: Do such sentences about another rule?
  study: window-sources
  contrast: ablation-abstention-opener
  where: {arm: with-rule}
- finding: Do made-up words?
  study: window-sources
  contrast: ablation-abstention-opener
  where: {arm: with-nonsense}
- finding: Do the two texts raise the loss on everyday text? (nats)
  study: window-sources
  contrast: ablation-loss
  where: {arm: [with-format-text, with-unknown-text]}
- finding: On fresh seeds, does the text about JSON protect the format?
  study: window-confirm
  contrast: json
- finding: More than its shuffled words do?
  study: window-confirm
  contrast: meaning
- finding: Does it protect "I do not know"?
  study: window-confirm
  contrast: abstention
- finding: Does a searched mix protect both behaviours on fresh seeds?
  study: window-search
  contrast: confirmation
