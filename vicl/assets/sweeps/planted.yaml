# The five planted models, whose right verdicts are known. They are controls for the tool, and no evidence for the paper.
# It makes every figure and table that colour and shape allow, in a few minutes on a laptop's CPU.
models: [planted:habit, planted:stubborn, planted:grounded, planted:blind, planted:contrarian]
tasks: [color, shape]
settings: [simple, complex]
shots: [0, 1, 2, 4, 16]
contexts: 4
together: true
max_tokens: 8

also:
  - {models: [planted:habit], experiment: masking, settings: [complex], shots: [16], queries: 48}
  - {models: [planted:habit, planted:stubborn, planted:blind], experiment: linear-probe, settings: [complex], shots: [16], contexts: 1}
  - {models: [planted:habit], data: builtin-expanded, settings: [complex], shots: [0, 16]}
  - {models: [planted:habit], condition: shuffled-labels, shots: [1, 2, 4, 16], queries: 48}
  - {models: [planted:habit], condition: caption-only, settings: [complex], shots: [0]}
  - {models: [planted:habit], condition: language-prior, settings: [complex], shots: [0, 16], queries: 48}
  - models: [planted:habit]
    condition: [blank-pictures, vision-only, "demos:simple", "demos:shape"]
    tasks: [color]
    settings: [complex]
    shots: [16]
    queries: 48
