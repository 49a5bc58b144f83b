"""A response gets one score, whether it is read from a store, a DataFrame or a file."""

import random

import pandas as pd
import pytest

import vicl
from vicl.core.records import Response

ANSWERS = ["2", "3", "3.0", "03", "three", "\uff13", "none", "N/A", "nan", "", " 2 ", "2 or 3", "Legs"]
TEMPLATES = ["{{{}}}", "It has {} legs.", "{}", "I count 2, so {{{}}}", "\\boxed{{{}}}", "**{}**"]
COLUMNS = ["answer", "status", "correct", "choice", "read_from", "p_label", "p_prior", "chance"]


@pytest.mark.parametrize("seed", range(3))
def test_load_results_scores_stored_and_imported_responses_equally(fake, birds, tmp_path, seed):
    rng = random.Random(seed)
    texts = [template.format(answer) for template in TEMPLATES for answer in ANSWERS]
    rng.shuffle(texts)
    fake.reply = lambda _: Response(texts.pop() if texts else "{2}", rng.choice([(0.75, 0.25), (0.25, 0.75), ()]))
    stored = vicl.evaluate(fake.model, birds, shots=[0, 2], contexts=6, progress=False)
    assert not texts

    stored.to_csv(tmp_path / "results.csv", index=False)
    unscored = stored.drop(columns=COLUMNS)
    for source in (stored, tmp_path / "results.csv", unscored):
        pd.testing.assert_frame_equal(vicl.load_results(source)[COLUMNS], stored[COLUMNS])
