# A first look, in a few minutes on a laptop's CPU: two verdicts on drawn traffic signs.
# The real model is asked only what its verdict needs.
models: [HuggingFaceTB/SmolVLM-256M-Instruct]
experiment: diagnose
engine: hf  # the one that can be probed
data: builtin
tasks: [shape]
settings: [complex]
shots: [0, 4]
contexts: 2
queries: 32
pool: 36  # the pictures that its linear probe is fitted on

also:
  # A control, trained to have a habit that demonstrations correct. It is no evidence for the paper.
  - {models: [planted:habit], experiment: evaluate, shots: [0, 1, 2, 4], contexts: 4, queries: 120, together: true}
