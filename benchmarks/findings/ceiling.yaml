- finding: The twins are level within the scope
  paper: 45 against 44
  study: ceiling
  contrast: in-scope
  expect: equivalent
- finding: The filtered model trails beyond it
  paper: −7
  study: ceiling
  contrast: pretrained
  expect: lower
- finding: It trails after post-training within the scope
  paper: 16, against a twin's 17 to 30
  study: ceiling
  contrast: after-within
  expect: lower
- finding: Unfiltered post-training helps it (a gain is negative)
  paper: −8
  study: ceiling
  contrast: gain
  expect: lower
- finding: It still trails after that
  paper: −12
  study: ceiling
  contrast: after-unfiltered
  expect: lower
- finding: The gap widens in that post-training
  paper: −5
  study: ceiling
  contrast: narrows
  expect: lower
- finding: On real text, its excess loss rises with difficulty
  paper: it rises
  study: ceiling-novels
  contrast: rise
  expect: higher
- finding: It goes on rising well past the boundary
  paper: gradually
  study: ceiling-novels
  contrast: second-half
  expect: higher
- finding: Does the filter change the loss on the easiest text?
  study: ceiling-novels
  contrast: in-scope
- finding: Size helps the filtered model within the scope
  paper: 51 to 68 at grade K
  study: ceiling-size
  contrast: in-scope
  expect: higher
- finding: Size does not help it far beyond
  paper: 0 to 1 at grade 8
  study: ceiling-size
  contrast: beyond
  expect: equivalent
- finding: Does it gain more from size there than its twin?
  study: ceiling-size
  contrast: closes
- finding: Does it gain more from a larger budget than its twin?
  study: ceiling-budget
  contrast: closes
- finding: Does it differ from its twin at 100 times the budget?
  study: ceiling-budget
  contrast: remains
