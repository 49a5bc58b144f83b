"""The real `paper` sweep, planned by the real planner and filled with simulated responses. For tests only."""

import numpy as np
import pandas as pd

from vicl.analysis.run import Run
from vicl.icl.series import format_mask_condition
from vicl.run.cost_estimate import _load_placeholder_examples
from vicl.run.runner import plan_all
from vicl.run.sweep import expand_sweep, read_sweep

# The attention shift is equal for all models: small on the paper's two tasks, 4 times larger on the other three.
SHIFTS = {"counting": -0.002, "color": -0.002, "shape": -0.008, "direction": -0.008, "spatial": -0.008}


def _simulate_rows(plan, block, rng):
    metadata = {"model": plan.model.name, "data": block.examples.data, "prompt": "default", "engine": plan.model.engine}
    metadata |= {"precision": plan.model.dtype, "decoding": plan.decoding.name, "thinking": plan.model.thinking}
    metadata |= {name: getattr(block, name) for name in ("condition", "shots", "seed", "mask", "lens")}
    metadata |= {"condition": format_mask_condition(block.mask, block.lens, block.mask_seed)} if block.mask else {}
    labels = block.examples.labels
    for context in range(len(block.contexts)):
        for example in map(block.examples.rows.get, block.queries):
            row = example | metadata | {"context": context}
            if block.condition == "probe":
                prior_attention = 0.01 + SHIFTS[example["task"]] * (block.shots > 0)
                row |= {"attention_prior": prior_attention, "attention_grounding": 0.01, "attention_other": 0.01}
                row |= dict.fromkeys(["layers", "layers_prior", "layers_grounding", "layers_other"], 9)
                yield row | {"tokens": 16, "mask_prior": [5], "mask_grounding": [6], "overlap": 0, "matched": True}
            else:
                prediction = example["label"] if rng.random() < 0.7 else labels[0]
                row |= {
                    "choice": prediction,
                    "answer": prediction,
                    "correct": prediction == example["label"],
                    "status": "ok",
                }
                row |= {"chance": 1 / len(labels), "p_label": rng.random(), "p_prior": 0.1}
                yield row | {"probabilities": dict.fromkeys(labels, 1 / len(labels))}


def simulate_paper_run(queries=6, contexts=1):
    _, jobs = expand_sweep(read_sweep("paper"), {"queries": queries, "contexts": contexts})
    plans = [plan for _, plan in plan_all(jobs, gpu=True, offline=True, load=_load_placeholder_examples)]
    rng = np.random.default_rng(0)
    rows = [row for plan in plans for block in plan.blocks for row in _simulate_rows(plan, block, rng)]
    results, probes = (
        pd.DataFrame(r for r in rows if (r["condition"] == "probe") == is_probe) for is_probe in (False, True)
    )
    return Run(results, probes.drop(columns=["condition", "mask"]))
