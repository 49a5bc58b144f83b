"""User-defined frames, contexts and conditions."""

import pytest

import vicl
from vicl.core.records import Decoding, ImageRef, Request, Turn
from vicl.data.images import load_image_ref
from vicl.engines.families import INTERNVL3_5
from vicl.engines.models import THINK, ModelSpec
from vicl.engines.openai_protocol import build_completion_arguments
from vicl.icl.prompts import Shown
from vicl.run.runner import plan_all
from vicl.run.sweep import expand_sweep

CHAT = vicl.Frame(name="chat", system="Look closely.", turns=True)
SMALL = {"shots": [0, 2], "contexts": 2, "progress": False}


@pytest.mark.usefixtures("skip_figure_rendering")
def test_multiple_frames_load_model_once_and_form_separate_series(birds, fake, tmp_path):
    results = vicl.evaluate(fake.model, birds, frame=["default", CHAT], out=tmp_path, **SMALL)
    assert results["prompt"].value_counts().to_dict() == {"default": 36, "chat": 36} and fake.loads == 1
    assert sum(Turn("assistant") in request.context for request in fake.requests) == 24
    report = vicl.make_report(tmp_path)
    assert "under every prompt (default, chat)" in report.summary and "prompt default" in report.path.read_text()
    vicl.evaluate(fake.model, birds, frame=CHAT, out=tmp_path, **SMALL)
    assert fake.loads == 1


def test_completion_arguments_have_turns_and_one_system_message():
    example, model = (
        Shown(ImageRef("a", "a.png"), "Legs?", "3"),
        ModelSpec("m", "", INTERNVL3_5, "openai", thinking=True),
    )
    request = Request(CHAT.build_context_parts([example]), CHAT.build_query_parts(example), ())
    system, demonstration, answer, query = build_completion_arguments(model, request, Decoding(), lambda _: "url")[
        "messages"
    ]
    assert system == {"role": "system", "content": f"{THINK}\n\nLook closely."}
    assert (
        answer == {"role": "assistant", "content": "{3}"} and demonstration == query and demonstration["role"] == "user"
    )


def test_chat_template_that_drops_system_prompt_is_rejected(tiny, birds):
    template = "{% for m in messages if m.role == 'user' %}{% for p in m.content %}{{ p.text or '<image>' }}"
    with pytest.raises(vicl.ViclError, match="drops system messages"):
        vicl.evaluate(
            tiny(chat_template=template + "{% endfor %}{% endfor %}"), birds, frame={"system": "Hi."}, **SMALL
        )


def test_custom_contexts_keep_order_and_are_excluded_from_queries(birds, fake, tmp_path):
    table = vicl.load_data(birds).set_index("id")
    [query, *_], demos = table.index[table["role"] == "query"], list(table.index[table["role"] == "demo"])
    contexts = [[demos[2], demos[0]], [demos[0], demos[2]], [query]]
    vicl.evaluate(fake.model, birds, out=tmp_path, **SMALL)
    fake.requests.clear()
    results = vicl.evaluate(fake.model, birds, contexts=contexts, out=tmp_path, progress=False)
    actual_contexts = {
        tuple(segment.path[-6:] for segment in request.context if isinstance(segment, ImageRef))
        for request in fake.requests
    }
    assert actual_contexts == set(map(tuple, contexts)) and set(results["shots"]) == {0, 1, 2}
    assert results["id"].nunique() == 10 and table.loc[query, "group"] not in set(results["group"])
    assert set(vicl.load_results(tmp_path)["prompt"]) == {"default", "default, own contexts"}
    for parameters, message in [
        ({"contexts": [["x"]]}, "names 'x'"),
        ({"contexts": contexts, "shots": 3}, "only 0, 1, 2"),
    ]:
        with pytest.raises(vicl.ViclError, match=message):
            vicl.evaluate(fake.model, birds, **parameters)


MODULE = """
import vicl

def flip(shown, row):
    return shown.replace(picture=shown.image.rotate(180), question=f"{row['group']}: {shown.question}")

flipped = vicl.Condition("flipped", query=flip, context=reversed)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("skip_figure_rendering")
def test_custom_condition_runs_from_python_and_sweep(birds, fake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_controls.py").write_text(MODULE)
    vicl.evaluate(fake.model, birds, out="run", **SMALL)
    standard_requests, fake.requests = fake.requests, []
    results = vicl.evaluate(fake.model, birds, condition="my_controls:flipped", out="run", **SMALL)
    assert set(results["condition"]) == {"flipped"}
    for before, after in zip(standard_requests, fake.requests, strict=True):
        assert after.context == before.context[2:] + before.context[:2] and "bird " in after.query[1]
        assert load_image_ref(after.query[0]).rotate(180).tobytes() == load_image_ref(before.query[0]).tobytes()
    assert "flipped" in (vicl.make_report("run").path.parent / "tables" / "comparisons.csv").read_text()

    sweep = {
        "models": fake.model,
        "data": str(birds),
        "condition": "my_controls:flipped",
        "shots": [0, 2],
        "contexts": 2,
    }
    plans = [plan for _, plan in plan_all(expand_sweep(sweep, {})[1], gpu=False)]
    assert not any(any(plan.count_missing_rows(vicl.core.store.Store("run"))) for plan in plans)
    for condition, message in [
        ("my_controls:flip", "cannot be a function"),
        ("my_controls:gone", "Cannot import"),
        (vicl.Condition("standard", greedy=True), "another name"),
        (vicl.Condition("x", query=lambda shown, row: shown.image), "returned a Image"),
    ]:
        with pytest.raises(vicl.ViclError, match=message):
            vicl.evaluate(fake.model, birds, condition=condition, **SMALL)


@pytest.mark.slow
def test_probe_supports_frames_custom_contexts_and_conditions():
    data = vicl.load_data("builtin", "shape", "complex")
    job = {"frame": [{}, CHAT], "condition": "shuffled-labels", "contexts": vicl.sample_contexts(data, 2, 1)}
    job |= {"queries": 2, "max_tokens": 3, "greedy": True, "progress": False}
    results, probes = vicl.probe("planted:habit", data, "masking", lens="logit", **job)
    assert set(probes["prompt"]) == {f"{name}, own contexts, shuffled-labels" for name in ("default", "chat")}
    expected = vicl.evaluate("planted:habit", data, **job)["p_label"]
    assert sorted(results.query("condition == 'unmasked'")["p_label"]) == pytest.approx(sorted(expected), abs=1e-4)
