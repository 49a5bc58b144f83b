# The paper's grid on its published pictures. See what it costs first: vicl run paper --dry-run
models:
  - Qwen/Qwen3-VL-2B-Instruct
  - Qwen/Qwen3-VL-4B-Instruct
  - Qwen/Qwen3-VL-8B-Instruct
  - Qwen/Qwen3-VL-32B-Instruct
  - Qwen/Qwen3-VL-235B-A22B-Instruct
  - Qwen/Qwen2.5-VL-3B-Instruct
  - Qwen/Qwen2.5-VL-32B-Instruct
  - Qwen/Qwen3.5-4B
  - Qwen/Qwen3.5-27B
  - OpenGVLab/InternVL3_5-4B-HF
  - OpenGVLab/InternVL3_5-38B-HF
  - google/gemma-4-E4B-it
  - google/gemma-4-31B-it
data: paper
settings: [simple, no-prior, complex]
shots: [0, 1, 2, 4, 8, 16, 32]
contexts: 10
together: true  # one job a model, so that each loads once

also:
  # Figure 7(b). The high-count pictures were not published, so these are the built-in ones.
  - models: [Qwen/Qwen3-VL-4B-Instruct, Qwen/Qwen3-VL-8B-Instruct, Qwen/Qwen3-VL-32B-Instruct, Qwen/Qwen3-VL-235B-A22B-Instruct]
    data: builtin
    tasks: [counting]
    settings: [high-count]
    shots: [0, 16]
  # Table 1 again, decoded as the authors' code decodes it
  - models: [Qwen/Qwen3-VL-32B-Instruct, Qwen/Qwen2.5-VL-32B-Instruct, Qwen/Qwen3.5-27B, OpenGVLab/InternVL3_5-38B-HF, google/gemma-4-31B-it]
    greedy: true
    settings: [complex]
    shots: [0, 16]
  # Table 9
  - models: [Qwen/Qwen3-VL-32B-Instruct]
    data: paper-expanded
    settings: [complex]
    shots: [0, 16]
  # Figure 11 and Table 10(d)
  - models:
      - Qwen/Qwen3-VL-2B-Instruct
      - Qwen/Qwen3-VL-4B-Instruct
      - Qwen/Qwen3-VL-8B-Instruct
      - Qwen/Qwen3-VL-32B-Instruct
      - Qwen/Qwen3-VL-235B-A22B-Instruct
    condition: shuffled-labels
    settings: [simple]
  # Table 10(a). The greedy run above is the baseline of Tables 10 and 11.
  - models: [Qwen/Qwen3-VL-32B-Instruct]
    condition: blank-pictures
    tasks: [counting, color, shape]
    settings: [complex]
    shots: [0, 16]
  # Tables 10(c) and 11
  - models: [Qwen/Qwen3-VL-32B-Instruct]
    condition: [vision-only, "demos:simple", "demos:color", "demos:color/simple", "demos:color/mixed", "demos:shape"]
    tasks: [counting]
    settings: [complex]
    shots: [16]
  # Table 12
  - models: [Qwen/Qwen3-VL-32B-Instruct]
    condition: language-prior
    tasks: [counting, color, shape]
    settings: [complex]
    shots: [0, 16]
  # Table 3
  - models: [Qwen/Qwen3-VL-32B-Instruct]
    condition: caption-only
    tasks: [direction, spatial]
    settings: [complex]
    shots: [0]
  # Figure 12
  - models: [Qwen/Qwen3-VL-4B-Thinking, Qwen/Qwen3-VL-32B-Thinking, google/gemma-4-E4B-it, google/gemma-4-31B-it]
    condition: thinking
  # Figure 6(a) and Table 13(a)
  - models: [Qwen/Qwen3-VL-4B-Instruct, google/gemma-4-E4B-it]
    experiment: attention
    tasks: [counting, color]
    settings: [complex]
    shots: [16]
  # Figures 6 and 14, and Tables 10(a, b) and 13. Masking records attention as well.
  - models: [Qwen/Qwen3-VL-32B-Instruct, google/gemma-4-31B-it]
    experiment: masking
    settings: [complex]
    shots: [16]

slurm:  # used with --slurm
  time: "4:00:00"
