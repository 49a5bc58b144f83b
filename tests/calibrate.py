"""Count the verdicts of simulated models with known ground truth: python tests/calibrate.py [RUNS] [--rounds]

With --rounds, it compares the verdicts of `vicl diagnose` with the full grid's. docs/method.md reports these figures,
and the tests run the first seeds of each model.
"""

import argparse
from collections import Counter

import pandas as pd
from simulated import DESERVING, EFFECTS, IMPOSTORS, compute_early_and_full_verdicts

import vicl


def compare_early_stopping(model, seed):
    early, full, proportion = compute_early_and_full_verdicts(model, seed)
    return {"same": early == full, "replies": proportion, "prior-corrected": early == "prior-corrected"}


parser = argparse.ArgumentParser()
parser.add_argument("runs", type=int, nargs="?", default=500)
parser.add_argument("--rounds", action="store_true")
parser.add_argument("--first-seed", type=int, default=0)
given = parser.parse_args()
seeds, means = range(given.first_seed, given.first_seed + given.runs), {}
for name, model in (EFFECTS | IMPOSTORS | DESERVING).items():
    if given.rounds:
        means[name] = pd.DataFrame(compare_early_stopping(model, seed) for seed in seeds).mean()
        print(f"{name}: {', '.join(f'{share:.1%} {what}' for what, share in means[name].items())}", flush=True)
    else:
        counts = Counter(vicl.diagnose(model(seed))["verdict"].item() for seed in seeds)
        print(f"{name}: {', '.join(f'{count} {verdict}' for verdict, count in counts.most_common())}", flush=True)
if means:
    print(pd.DataFrame(means).mean(axis=1).to_string())
