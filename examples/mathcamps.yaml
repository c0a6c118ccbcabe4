name: mathcamps
description: SmolLM2-135M on MathCAMPS, after three examples that explain their answer and after three that do not.
base: HuggingFaceTB/SmolLM2-135M
stages: {}
data:
  camps:
    url: https://raw.githubusercontent.com/gpoesia/mathcamps/46593eb08001e0aa084a0a839195ce0a4615a45b/problems/v1/mathcamps.json
    where: {type: original-problem}
evals:
  camps:
    kind: task
    data: camps
    after: base
    problems: 196
    prompt: plain
    shots: 3
    examples: graded
    explanations: both
    max_new_tokens: 40
