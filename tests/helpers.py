"""Synthetic data and a fake engine, for tests only."""

import contextlib
import csv
import io
import random
import re
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from vicl.core.records import Response

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def save_noise_image(path, seed):
    """Save an image of random color blocks that is unique to `seed`."""
    blocks = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(blocks).resize((64, 64), Image.Resampling.NEAREST).save(path)
    return path


def read_rows(directory):
    with (directory / "metadata.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(directory, rows):
    with (directory / "metadata.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)
    return directory


def make_dataset(directory, pairs):
    rows = []
    for index in range(2 * pairs):
        name = save_noise_image(directory / f"{index:02}.png", index).name
        metadata = {"label": 2 + index % 2, "prior_label": 2, "group": f"bird {index // 2}"}
        rows.append({"file_name": name, "question": "How many legs?", **metadata})
    return write_rows(directory, rows)


def collect_responses(engine, requests, decoding):
    """Return the engine's responses in request order."""
    responses = {index: response for batch in engine.answer(requests, decoding) for index, response in batch.items()}
    return [responses[index] for index in range(len(requests))]


def get_true_label(request):
    """Return the label of a query from `make_dataset`."""
    return str(2 + int(Path(request.query[0].path).stem) % 2)


def sample_response(request):
    label = random.Random(request.seed).choice(request.labels)
    return Response(f"{{{label}}}", tuple(float(label == other) for other in request.labels), prompt_tokens=10)


class FakeEngine:
    exposes_states = False

    def __init__(self, directory):
        directory.mkdir()
        (directory / "config.json").write_text('{"model_type": "made-up"}')
        self.model, self.requests, self.loads, self.batches = str(directory), [], 0, 0
        self.reply, self.batch_size = sample_response, 4

    def record_load(self):
        self.loads += 1
        return self

    def answer(self, requests, decoding):
        self.decoding = decoding
        for start in range(0, len(requests), self.batch_size):
            batch = dict(enumerate(requests[start : start + self.batch_size], start))
            self.requests += batch.values()
            self.batches += 1
            yield {index: self.reply(request) for index, request in batch.items()}

    def validate_requests(self, requests, decoding):
        pass

    def close(self):
        pass


def run_card(directory, picture):
    """Run the last code block of a cure's README on an image and return its stdout. It must not use vicl."""
    code = re.findall(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)[-1]
    assert "vicl" not in code
    shutil.copy(picture, directory / "picture.png")
    with contextlib.chdir(directory), contextlib.redirect_stdout(stdout := io.StringIO()):
        exec(code, {})
    return stdout.getvalue().strip()
