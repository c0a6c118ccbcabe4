# The findings of Li, Zheng, Wu and Chen (arXiv 2610.05292), and the contrast that tests each.
- finding: An anchor keeps the reference's log-odds (gamma − 1)
  paper: gamma 0.93 to 1.02
  study: fates-matched
  contrast: gamma
  expect: equivalent
- finding: At matched reward, anchored RL keeps more use than SFT (U)
  paper: 1.00 against 0.15
  study: fates-matched
  contrast: use
  expect: higher
- finding: It keeps more variance (A)
  paper: 0.69 against 0.13
  study: fates-matched
  contrast: room
  expect: higher
- finding: It keeps more of the invisible part (R_inv)
  paper: 1.00 against 0.75
  study: fates-matched
  contrast: invisible
  expect: higher
- finding: Under GRPO, use is off at beta 0.003 (U − 0.6)
  paper: switches on between 0.003 and 0.02
  study: fates-beta
  contrast: switch
  where: {arm: beta-0_003}
  expect: lower
- finding: Under GRPO, use is on at beta 0.02 (U − 0.6)
  paper: switches on between 0.003 and 0.02
  study: fates-beta
  contrast: switch
  where: {arm: beta-0_02}
  expect: higher
- finding: Under SFT, weight decay erases the invisible part (R_inv, against no decay)
  paper: R_inv falls to 0.001
  study: fates-decay
  contrast: erasure
  expect: lower
- finding: Under decay, an anchor keeps more of the invisible part than SFT (R_inv)
  paper: 0.64 against 0.001
  study: fates-decay
  contrast: anchor
  expect: higher
- finding: Under decay, an anchor still loses a third of it (R_inv − 0.64)
  paper: "0.64"
  study: fates-decay
  contrast: kept
  expect: equivalent
- finding: On the paper's schedule, erasure is complete (R_inv − 0.001)
  paper: "0.001"
  study: fates-erasure
  contrast: depth
  expect: equivalent
- finding: On the paper's schedule, the visible part survives (R_vis − 1)
  paper: only the invisible part is erased
  study: fates-erasure
  contrast: visible
  expect: equivalent
- finding: In a language model, anchored GRPO returns to the reference's log-odds (gamma − 1)
  paper: within 1,000 steps
  study: fates-amplify
  contrast: anchored
  expect: equivalent
- finding: In a language model, unanchored GRPO amplifies the log-odds (gamma − 15)
  paper: 10 to 20 times
  study: fates-amplify
  contrast: amplified
  expect: equivalent
- finding: It makes them that much larger, in any direction (amplification − 15)
  paper: 10 to 20 times
  study: fates-amplify
  contrast: size
  expect: equivalent
- finding: On the paper's schedule, does a nonlinear probe find the erased part? (R²)
  study: fates-erasure
  contrast: nonlinear
- finding: Does an anchor turn the belief's subspace more than SFT? (degrees)
  study: fates-geometry
  contrast: rotation
- finding: After SFT, does the next-token head still find the belief in the body? (U_old_head − 1)
  study: fates-geometry
  contrast: body
- finding: Does SFT's head still read the belief from the pretrained body? (U_new_head − 1)
  study: fates-geometry
  contrast: head
- finding: Does a rerouted model learn a new reward as fast as the pretrained one? (mean reward)
  study: fates-revival
  contrast: against-pretrained
  where: {arm: rerouted}
- finding: Does an erased model learn it as fast as the pretrained one? (mean reward)
  study: fates-revival
  contrast: against-pretrained
  where: {arm: erased}
- finding: As fast as a fresh one? (mean reward)
  study: fates-revival
  contrast: against-fresh
  where: {arm: erased}
- finding: Does a reward at the end keep more of what matters later than a myopic one? (R_later)
  study: fates-horizon
  contrast: later
- finding: Does it under weight decay? (R_later)
  study: fates-horizon
  contrast: later-decay
- finding: In `clock`, decay erases the invisible part in a transformer (R_inv, against no decay)
  paper: R_inv falls to 0.001
  study: fates-needs
  contrast: erasure
  where: {arm: "sft-decay[model=transformer]"}
  expect: lower
- finding: It does so in a GRU (R_inv, against no decay)
  paper: a GRU erases too
  study: fates-needs
  contrast: erasure
  where: {arm: "sft-decay[model=gru]"}
  expect: lower
- finding: In a transformer, decay takes more of the invisible part than of the visible one (R_inv − R_vis)
  paper: only the invisible part is erased
  study: fates-needs
  contrast: selective
  where: {arm: "sft-decay[model=transformer]"}
  expect: lower
- finding: It does so in a GRU (R_inv − R_vis)
  paper: a GRU erases along the same line
  study: fates-needs
  contrast: selective
  where: {arm: "sft-decay[model=gru]"}
  expect: lower
- finding: Under decay, an anchored transformer keeps less of the invisible part than of the visible one (R_inv − R_vis)
  paper: R_inv 0.64
  study: fates-needs
  contrast: selective
  where: {arm: "anchored-decay[model=transformer]"}
  expect: lower
- finding: Does an anchored GRU? (R_inv − R_vis)
  study: fates-needs
  contrast: selective
  where: {arm: "anchored-decay[model=gru]"}
- finding: A next-token loss keeps the invisible part in a GRU (R_inv, against decay alone)
  paper: kept
  study: fates-needs
  contrast: next-token
  where: {arm: "next-token-decay[model=gru]"}
  expect: higher
- finding: It does not keep it in a transformer (R_inv, against decay alone)
  paper: not kept
  study: fates-needs
  contrast: next-token
  where: {arm: "next-token-decay[model=transformer]"}
  expect: equivalent
- finding: A GRU erases as far as a transformer (R_inv)
  paper: along the same line
  study: fates-needs
  contrast: same-line
  expect: equivalent
