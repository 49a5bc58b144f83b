# Both SmolVLM models on the built-in drawings, for a CPU. docs/reference.md says which rows are kept in figures/.
# SmolVLM-500M is run at the paper's size, under two layouts of the prompt. The controls and the smaller model get less.
models: [HuggingFaceTB/SmolVLM-500M-Instruct]
data: builtin
settings: [complex, simple]
shots: [0, 4, 16]
contexts: 10
max_tokens: 32
dtype: float32
together: true
out: runs/reference

also:
  - {settings: [complex], frame: {name: turns, turns: true}}
  # A probe can decide a verdict, so both layouts get one. Otherwise their verdicts could differ for that reason alone.
  - {experiment: linear-probe, settings: [complex], shots: [16], contexts: 1, frame: [default, {name: turns, turns: true}]}
  - {settings: [no-prior], contexts: 2, queries: 24}
  - {tasks: [counting], settings: [high-count], shots: [0, 16], contexts: 2, queries: 45}
  - {experiment: masking, settings: [complex], shots: [16], contexts: 4, queries: 24}
  - {condition: shuffled-labels, settings: [simple], shots: [16], contexts: 4, queries: 24}
  - condition: [blank-pictures, language-prior]
    tasks: [counting, color, shape]
    settings: [complex]
    shots: [0, 16]
    contexts: 4
    queries: 24
  - condition: [vision-only, "demos:simple", "demos:color", "demos:color/simple", "demos:color/mixed", "demos:shape"]
    tasks: [counting]
    settings: [complex]
    shots: [16]
    contexts: 4
    queries: 24
  - {condition: caption-only, tasks: [direction, spatial], settings: [complex], shots: [0]}
  - {data: builtin-expanded, settings: [complex], shots: [0, 16], contexts: 2, queries: 24}
  - {models: [HuggingFaceTB/SmolVLM-256M-Instruct], shots: [0, 16], contexts: 4, queries: 48}
