"""Time resuming and reporting on a store of the paper's size: python tests/scale.py DIRECTORY

The responses are synthetic, so DIRECTORY holds no real result. The first call populates it, and every call is timed.
"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from vicl.core.records import Response
from vicl.core.store import Store
from vicl.run.runner import _finalize_submission, plan_all
from vicl.run.sweep import expand_sweep, read_sweep

Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
os.chdir(sys.argv[1])
models = [f"made-up-{number}" for number in range(11)]
for name in models:
    Path(name).mkdir(exist_ok=True)
    Path(name, "config.json").write_text(f'{{"model_type": "{name}"}}')
grid = "shots: [0, 1, 2, 4, 8, 16, 32]\nsettings: [simple, no-prior, complex]\ntogether: true\nout: run\n"
Path("sweep.yaml").write_text(f"models: {models}\n{grid}")

if not (store := Store("run")).exists:
    store.create()
    entries, chance = expand_sweep(read_sweep("sweep.yaml"), {})[1], random.Random(0)
    for submission, plan in plan_all(entries, gpu=False):
        for block in plan.blocks:
            labels, replies = block.examples.labels, {}
            for key in block.keys:
                weights = [chance.random() for _ in labels]
                total, label = sum(weights), chance.choice(labels)
                replies[key] = Response(
                    f"It is {{{label}}}.", tuple(weight / total for weight in weights), False, "", 900, 600
                )
            store.get_partition(block.partition_name).append(replies, job := f"0-{submission.name}")
        made = {"model": {"runner": None, "revision": "", "dtype": ""}, "versions": {}, "commit": None, "blocks": []}
        made["hardware"] = {"gpus": [], "cores": 0, "system": "made up"}
        (store.folder / "manifests").mkdir(exist_ok=True)
        (store.folder / "manifests" / f"{job}.json").write_text(json.dumps(made))
        _finalize_submission(submission, plan, store)
        submission.write_status("done")
        submission.executed.parent.mkdir(exist_ok=True)
        submission.executed.touch()

RESUME = """
from vicl.run import runner, sweep

def only_the_report_is_left(steps, *_):
    assert [step.name for step in steps] in ([], ["figures"])

runner.run_submissions = only_the_report_is_left
runner.run_sweep(*sweep.expand(sweep.read_sweep("sweep.yaml"), {}))
"""
REPORT = "import vicl; vicl.make_report('run')"
for title, code in [("resume, up to the report", RESUME), ("report", REPORT)]:
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-c", code]).pid, 0)
    print(f"{title}: {time.perf_counter() - start:.0f} s, {usage.ru_maxrss / 1e6:.1f} GB, exit code {status}")
rows = sum(
    store.get_partition(str(path.relative_to(store.folder))).count() for path in store.folder.glob("replies/*/*")
)
print(f"{rows:,} rows; report.html has {Path('run/report.html').stat().st_size / 1e6:.1f} MB")
