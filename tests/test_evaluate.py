"""The protocol and the store, tested through `evaluate` with a fake engine that records its requests."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from helpers import make_dataset, read_rows, save_noise_image, write_rows

import vicl
from vicl.analysis.summary import summarize_results
from vicl.core import store as store_module
from vicl.core.records import Response
from vicl.data.images import make_image_ref
from vicl.engines.models import ModelSpec
from vicl.icl.prompts import format_prompt


@pytest.fixture
def run(fake, birds, tmp_path):
    def evaluate(**changes):
        fake.requests.clear()
        arguments = {"model": fake.model, "data": birds, "shots": [0, 2], "contexts": 2, "out": tmp_path / "run"}
        return vicl.evaluate(**arguments | changes, progress=False)

    return evaluate


def assert_same_results(a, b):
    pd.testing.assert_frame_equal(a.drop(columns="job"), b.drop(columns="job"))


def read_stored_keys(out):
    return [key for path in Path(out).rglob("*.parquet") for key in pq.read_table(path)["key"].to_pylist()]


def test_load_results_is_independent_of_task_execution_order(run, birds, tmp_path):
    tasks = ["counting", "shape", "beaks"]
    write_rows(birds, [row | {"task": tasks[number // 8]} for number, row in enumerate(read_rows(birds))])
    for directory_name, order in [("forth", tasks), ("back", tasks[::-1])]:
        for task in order:
            run(tasks=task, out=tmp_path / directory_name)
    forward_results, reverse_results = (
        vicl.load_results(tmp_path / directory_name) for directory_name in ("forth", "back")
    )
    assert_same_results(forward_results, reverse_results)
    assert list(reverse_results["task"].unique()) == tasks
    assert set(summarize_results(reverse_results[::-1], pool_tasks=True)["task"]) == {"counting, shape, beaks"}


def test_prompt_interleaves_images_with_their_texts_in_order(run, fake, birds):
    write_rows(birds, [row | {"question": f"Legs in {row['file_name']}?"} for row in read_rows(birds)])
    results, data = run(shots=2, contexts=1), vicl.load_data(birds)
    [context], examples = vicl.sample_contexts(data, 2, n=1), data.set_index("id")
    assert len(results) == len(fake.requests) == 12
    for request, query in zip(fake.requests, results["id"], strict=True):
        assert list(request.parts[::2]) == [make_image_ref(birds / name) for name in [*context, query]]
        question_texts = [
            f"\nLook at the picture above.\nQuestion: Legs in {name}? Options: 2, 3. Put your answer in curly brackets."
            for name in [*context, query]
        ]
        answer_texts = [f"\nAnswer: {{{label}}}\n\n" for label in examples.loc[context, "label"]]
        assert list(request.parts[1::2]) == [
            q + answer for q, answer in zip(question_texts, [*answer_texts, ""], strict=True)
        ]
        assert examples.loc[query, "group"] not in set(examples.loc[context, "group"]) and request.labels == ("2", "3")


def test_custom_frame_does_not_expand_placeholders_in_question(run, fake, birds):
    write_rows(birds, [row | {"question": "$answer in braces: {...}"} for row in read_rows(birds)])
    run(
        shots=1,
        contexts=1,
        frame={"instruction": "", "demonstration": "Q: $question A: $answer;", "query": "Q: $question"},
    )
    _, demonstration_text, _, query_text = fake.requests[0].parts
    assert demonstration_text[:-2] == "Q: $answer in braces: {...} A: " and query_text == "Q: $answer in braces: {...}"


def test_evaluate_scores_rows_by_paper_protocol(run, fake):
    responses = [
        Response("{2}", (0.3, 0.7)),
        Response("2", (0.9, 0.1)),
        Response("{23}", (0.6, 0.4)),
        Response("So", (0.5, 0.5), True),
    ]
    fake.reply = lambda _: responses.pop(0)
    data = vicl.load_data(fake.model.replace("fake-model", "birds"))
    data = data.assign(role=["query" if n in (0, 2, 4, 6) else "demo" for n in range(24)], group=data["id"])
    results = run(data=data, shots=0)
    assert list(results["label"]) == ["2"] * 4 and list(results["context"]) == [0] * 4
    assert list(results["correct"]) == [True, False, False, False]
    assert list(results["status"]) == ["ok", "no-answer", "ok", "truncated"]
    assert list(results["choice"]) == ["2", "2", "23", "2"] and list(results["p_label"]) == [0.3, 0.9, 0.6, 0.5]
    assert results["probabilities"][0] == {"2": 0.3, "3": 0.7} and results["p_prior"][0] == 0.3


def test_evaluate_loads_no_model_for_completed_run(run, fake, tmp_path):
    first = run()
    assert len(first) == 36 and run().equals(first) and fake.loads == 1
    assert vicl.load_results(tmp_path / "run").equals(first)


def test_contexts_are_independent_of_query_limit(run, fake):
    run(queries=4)
    run()
    assert len(fake.requests) == 36 - 12


def replace_images(birds, fake):
    for number in range(24):
        save_noise_image(birds / f"{number:02}.png", 100 + number)


def replace_question(birds, fake):
    write_rows(birds, [row | {"question": "Count the legs."} for row in read_rows(birds)])


def replace_weights(birds, fake):
    Path(fake.model, "model.safetensors").write_bytes(b"trained further")


@pytest.mark.parametrize(
    "change",
    [
        replace_images,
        replace_question,
        replace_weights,
        {"seed": 1},
        {"dtype": "bfloat16"},
        {"frame": {"instruction": "Hi."}},
    ],
)
def test_evaluate_recomputes_rows_when_model_input_changes(run, fake, birds, tmp_path, change):
    run()
    fake.reply = lambda _: Response("new", (0.5, 0.5))
    run(**change if isinstance(change, dict) else change(birds, fake) or {})
    responses = vicl.load_results(tmp_path / "run")["reply"]
    assert len(fake.requests) == (responses == "new").sum() == 36 and len(responses) == (36 if callable(change) else 72)
    assert len(read_stored_keys(tmp_path / "run")) == 72


def test_store_keeps_rows_of_other_models_and_decodings(run, fake, tmp_path):
    other = shutil.copytree(fake.model, tmp_path / "other")
    (other / "model.safetensors").write_bytes(b"other")
    for change in ({}, {"model": other}, {"max_tokens": 8}):
        run(**change)
        assert len(fake.requests) == 36
    assert list(vicl.load_results(tmp_path / "run").groupby(["model", "decoding"]).size()) == [36] * 3


def test_load_results_drops_shot_counts_of_replaced_images(run, fake, birds, tmp_path):
    run()
    replace_images(birds, fake)
    run(shots=0)
    assert set(vicl.load_results(tmp_path / "run")["shots"]) == {0}


def test_reverting_question_reuses_stored_rows(run, fake, birds, tmp_path):
    first, rows = run(), read_rows(birds)
    replace_question(birds, fake)
    run()
    write_rows(birds, rows)
    run()
    assert not fake.requests and vicl.load_results(tmp_path / "run").equals(first)


def test_evaluate_reuses_rows_after_label_path_or_batch_size_change(run, fake, birds, tmp_path):
    roles = vicl.load_data(birds).set_index("id")["role"]
    rows = [row | {"role": roles[row["file_name"]]} for row in read_rows(birds)]
    before = run(data=write_rows(birds, rows))
    mislabelled_row = next(row for row in rows if row["role"] == "query" and row["label"] == "3")
    mislabelled_row["label"] = "2"
    after = run(data=write_rows(birds, rows).rename(tmp_path / "moved"), engine_options={"batch_size": 2})
    is_relabelled = after["id"] == mislabelled_row["file_name"]
    assert (
        fake.loads == 1
        and list(after["correct"] != before["correct"]) == list(is_relabelled)
        and is_relabelled.sum() == 3
    )


def test_evaluate_resumes_after_interrupted_write(run, fake, tmp_path, monkeypatch):
    fake.batch_size, arguments = 3, {"shots": 2, "contexts": 5}
    uninterrupted, write = run(**arguments, out=tmp_path / "unbroken"), store_module.write_atomic
    assert fake.batches == 20

    def write_or_crash(path, content):
        if path.suffix == ".parquet" and fake.batches == 28:
            path.with_name(".half.tmp").write_bytes(content[: len(content) // 2])
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store_module, "write_atomic", write_or_crash)
        run(**arguments)
    assert len(vicl.load_results(tmp_path / "run")) == 21
    fake.batches = 0
    assert_same_results(run(**arguments), uninterrupted)
    assert fake.batches == 13 and sorted(read_stored_keys(tmp_path / "run")) == sorted(
        read_stored_keys(tmp_path / "unbroken")
    )


def test_concurrent_identical_jobs_compute_each_row_once(run, fake, birds, tmp_path):
    def evaluate(_):
        return vicl.evaluate(fake.model, birds, [0, 2], 5, tmp_path / "run", progress=False)

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(evaluate, range(3))
    assert len(first) == len(fake.requests) == len(read_stored_keys(tmp_path / "run")) == 72
    assert all(other.equals(first) for other in others)


@pytest.mark.parametrize("other", [{"frame": {"turns": True}}, {"condition": "blank-pictures"}, {"seed": 1}])
def test_concurrent_jobs_with_different_prompts_do_not_block(run, fake, other):
    barrier, original_responder = threading.Barrier(2, timeout=30), fake.reply

    def generate_response(request):
        barrier.wait()
        return original_responder(request)

    fake.reply = generate_response
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda changes: len(run(shots=2, **changes)), [{}, other])) == [24, 24]


def test_blocked_job_reports_waiting_status(run, fake, monkeypatch):
    status_event, original_responder = threading.Event(), fake.reply
    monkeypatch.setattr("vicl.icl.executor.report_status", lambda text: "waiting" in text and status_event.set())

    def generate_response(request):
        assert status_event.wait(30)
        return original_responder(request)

    fake.reply = generate_response
    with ThreadPoolExecutor(2) as pool:
        assert_same_results(*pool.map(lambda _: run(shots=2), range(2)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "./no/such/model"}, "Cannot find the model"),
        ({"tasks": "shape"}, "Unknown task 'shape'"),
        ({"settings": "hard"}, "Unknown setting 'hard'"),
        ({"data": "bultin"}, "Did you mean 'builtin'"),
        ({"shots": 13}, "Use 0 to 12 shots"),
        ({"querys": 2}, "Did you mean 'queries'"),
        ({"shots": -1}, "'shots' cannot be -1"),
        ({"shots": []}, "'shots' cannot be"),
        ({"shots": 2.5}, "'shots' cannot be 2.5"),
        ({"contexts": 0}, "'contexts' cannot be 0"),
        ({"queries": True}, "'queries' cannot be True"),
        ({"engine": "transformers"}, "Unknown engine"),
        ({"dtype": "fp16"}, "Unknown dtype"),
        ({"thinking": True}, "cannot enable thinking"),
        ({"engine_options": {"batch": 2}}, "Did you mean 'batch_size'"),
        ({"engine_options": {"batch_size": 0}}, "cannot be 0"),
        ({"engine_options": {"device": 0}}, "must be of type str"),
        ({"frame": {"query": "$answer"}}, r"may use only \$question"),
    ],
)
def test_evaluate_rejects_invalid_arguments_before_loading_model(run, fake, tmp_path, change, message):
    before = run()
    with pytest.raises(vicl.ViclError, match=message):
        run(**change)
    assert fake.loads == 1 and vicl.load_results(tmp_path / "run").equals(before)


def test_evaluate_rejects_unreadable_image_and_unwritable_directory(run, fake, birds):
    with pytest.raises(vicl.ViclError, match="Cannot write in"):
        run(out=birds / "00.png" / "run")
    (birds / "05.png").write_bytes(b"not a picture")
    with pytest.raises(vicl.ViclError, match=r"Row 7: Cannot read the image .*05\.png"):
        run()
    assert fake.loads == 0


def test_model_load_failure_preserves_stored_rows(run, tmp_path, monkeypatch):
    before = run()
    monkeypatch.setattr(ModelSpec, "load", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(seed=1)
    assert vicl.load_results(tmp_path / "run").equals(before)


def test_manifest_records_parameters_versions_and_hardware(run, tmp_path):
    [name] = run(seed=3)["job"].unique()
    manifest = json.loads((tmp_path / "run" / "store" / "manifests" / f"{name}.json").read_text())
    assert manifest["parameters"]["seed"] == 3 and manifest["model"]["runner"] == "FakeEngine"
    assert {"vicl", "torch", "transformers"} <= set(manifest["versions"]) and manifest["hardware"]["cores"]


def test_load_results_rejects_newer_store_format(run, tmp_path):
    run()
    (tmp_path / "run" / "store" / "format.json").write_text('{"format": 3}')
    with pytest.raises(vicl.ViclError, match="Upgrade vicl"):
        vicl.load_results(tmp_path / "run")


def test_zero_shot_prompt_has_no_placeholder_or_mention_of_examples(run, fake):
    run(shots=0)
    text = format_prompt(fake.requests[0].parts)
    assert not fake.requests[0].context and "{" not in text and "example" not in text.lower()


@pytest.mark.parametrize("question", [r"Is it $\frac{1}{2}$?", "Which of {circle, square} is it?"])
def test_braces_in_question_do_not_suppress_answer_instruction(run, fake, birds, question):
    run(data=write_rows(birds, [row | {"question": question} for row in read_rows(birds)]), shots=0)
    assert fake.requests[0].query[1].endswith(f"{question} Options: 2, 3. Put your answer in curly brackets.")


def test_evaluate_passes_original_label_spellings_to_engine(run, fake, birds):
    write_rows(
        birds,
        [row | {"label": {"2": "red", "3": "pH Blue"}[row["label"]], "prior_label": "red"} for row in read_rows(birds)],
    )
    for data in (birds, vicl.load_data(birds)):
        run(data=data, shots=0, out=None)
        assert {(request.labels, request.spellings) for request in fake.requests} == {
            (("ph blue", "red"), ("pH Blue",))
        }


def test_evaluate_warns_of_too_few_queries_before_loading_model(run, tmp_path, caplog, monkeypatch):
    run(data=make_dataset(tmp_path / "many", pairs=40), shots=0)
    assert not caplog.text
    monkeypatch.setattr(ModelSpec, "load", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(queries=4)
    assert "too few for any verdict" in caplog.text
