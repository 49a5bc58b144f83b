import base64
import csv
import gzip
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from helpers import read_rows, write_rows

import vicl
from vicl.analysis.bootstrap import ClusterBootstrap, compute_wilson_interval, estimate_difference, estimate_proportion
from vicl.analysis.summary import summarize_results
from vicl.core.records import Response
from vicl.report.page import make_report

HOSTILE = '</div><script>alert(1)</script><img src=x onerror="alert(2)"> {{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def run(fake, birds, tmp_path):
    return lambda **changes: vicl.evaluate(
        **{"model": fake.model, "data": birds, "shots": [0, 2], "contexts": 2, "out": tmp_path / "run"} | changes,
        progress=False,
    )


@pytest.mark.slow
def test_report_escapes_questions_names_and_responses(run, fake, birds, tmp_path):
    write_rows(birds, [row | {"question": HOSTILE, "task": r"=cmd|$\x{$ <b>"} for row in read_rows(birds)])
    fake.reply = lambda _: Response(HOSTILE + " replied", (0.5, 0.5), thought=HOSTILE)
    run()
    page = Page(make_report(tmp_path / "run").path)
    assert "=cmd|" in page.text and [tag for tag, _ in page.tags].count("script") == 2
    assert all(attributes["src"].startswith("data:") for _, attributes in page.tags if "src" in attributes)
    with (tmp_path / "run" / "tables" / "fig04a_real_vs_counterfactual.csv").open() as file:
        assert {row["task"] for row in csv.DictReader(file)} == {r"'=cmd|$\x{$ <b>"}
    assert r"=cmd\|\$\\x{\$ \<b\>" in (tmp_path / "run" / "tables" / "fig04a_real_vs_counterfactual.md").read_text()
    assert r"\$\textbackslash{}x\{\$" in (tmp_path / "run" / "tables" / "fig04a_real_vs_counterfactual.tex").read_text()


@pytest.mark.slow
def test_report_needs_no_model_data_or_torch(run, fake, birds, tmp_path):
    run()
    shutil.rmtree(birds)
    shutil.rmtree(fake.model)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    script = "import sys; from vicl.run.cli import report; report(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, moved], check=True)
    page = Page(moved / "report.html")
    packed = page.text.partition("H4sI")[2].split()[0]
    data = json.loads(gzip.decompress(base64.b64decode("H4sI" + packed)))
    assert (
        len(data["replies"]["id"]["codes"]) == 36
        and 12 < len(data["pictures"]) <= 16
        and all(data["pictures"].values())
    )
    assert "three legs" not in page.text and "has the label “3”, where habit says “2”" in page.text


@pytest.mark.slow
def test_report_warns_of_partial_stale_and_unscored_results(run, fake, birds, tmp_path):
    run()
    write_rows(birds, [row | {"question": "Legs?"} for row in read_rows(birds)])
    responses = iter([Response("Two, I think: 2", None)] * 4)
    fake.reply = lambda _: next(responses)
    with pytest.raises(RuntimeError):
        run(shots=0)
    text = Page(make_report(tmp_path / "run").path).text
    assert "4 of 12 replies" in text and "no label probabilities" in text
    assert f"36 stored replies of {fake.model} are left out: their questions have changed" in text


@pytest.mark.slow
def test_report_shows_cached_token_percentage_including_zero(run, fake, tmp_path):
    for cached, expected_percentage in [(0, "0.0"), (90, "45.0")]:
        fake.reply = lambda _, cached=cached: Response("{2}", (1, 0), prompt_tokens=100, cached_tokens=cached)
        assert run(seed=cached)["cached_tokens"].sum() == 36 * cached
        page = make_report(tmp_path / "run").path.read_text()
        assert (
            "tokens from cache" in page
            and f"<td>{expected_percentage}</td></tr>" in page.partition('id="provenance"')[2]
        )


def test_summarize_results_matches_worked_example(run, fake):
    """Always "3" in the first context and "2" in the second; at zero shots "2" without brackets."""
    contexts = {}

    def generate_response(request):
        context_index = contexts.setdefault(request.context, len(contexts))
        return [Response("{3}", (0, 1)), Response("{2}", (1, 0)), Response("2", (1, 0))][context_index]

    fake.reply = generate_response
    summary = summarize_results(run()).set_index(["subset", "shots"])
    columns = ["queries", "score", "choice", "no_answer", "chance"]
    assert summary.loc[("real", 0), columns].tolist() == [6, 0, 1, 1, 0.5]
    assert summary.loc[("counterfactual", 2), columns].tolist() == [6, 0.5, 0.5, 0, 0.5]
    assert summary.loc[("real", 2), ["score_gain", "choice_gain"]].tolist() == [0.5, -0.5]
    assert summary.loc[("real", 2), "score_sd"] == pytest.approx(0.5**0.5) and summary.loc[("all", 2), "score_sd"] == 0


def test_summary_does_not_pool_series_or_different_shot_counts(run):
    base_results = run()
    results = pd.concat(
        [
            base_results,
            base_results.assign(seed=1),
            base_results.assign(task="second"),
            base_results[base_results["shots"] == 0].assign(task="third"),
        ]
    )
    pooled = summarize_results(results, pool_tasks=True).query("subset == 'all' and shots == 0")
    assert pooled[["seed", "task", "queries"]].to_numpy().tolist() == [
        [0, "custom, second", 24],
        [0, "third", 12],
        [1, "custom", 12],
    ]


def make_grid(queries, contexts, shots=16):
    rows = pd.DataFrame([(q, c) for c in range(contexts) for q in range(queries)], columns=["id", "context"])
    return rows.assign(task="t", setting="s", group=rows["id"], shots=shots)


def test_perfect_accuracy_gets_wilson_interval_over_queries():
    rows = make_grid(20, 10)
    assert estimate_proportion(
        ClusterBootstrap(rows).mean(np.ones(200), np.ones(200, bool))
    ) == compute_wilson_interval(1.0, 20)


def test_gain_is_paired_and_excludes_unmatched_queries():
    rows = pd.concat([make_grid(300, 1, shots=0), make_grid(200, 1)], ignore_index=True)
    is_correct = (
        (rows["id"] % 2 == 0) | (rows["id"] >= 200) | ((rows["shots"] > 0) & (rows["id"] % 20 == 1))
    ).to_numpy()
    gain = estimate_difference(
        ClusterBootstrap(rows, other_contexts=False).estimate_change(
            is_correct, (rows["shots"] == 0).to_numpy(), (rows["shots"] > 0).to_numpy()
        )
    )
    assert gain.value == pytest.approx(0.05) and 0 < gain.low < gain.high < 0.1  # unpaired, it would span 0.2


def test_gain_interval_is_clipped_at_100_points():
    rows = pd.concat([make_grid(8, 1, shots=0), make_grid(8, 1)], ignore_index=True)
    is_few_shot = (rows["shots"] > 0).to_numpy()
    gain = estimate_difference(ClusterBootstrap(rows).estimate_change(is_few_shot, ~is_few_shot, is_few_shot))
    assert gain.low < gain.value == gain.high == 1
