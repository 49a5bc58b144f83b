"""`vicl cure`: the remedy for each planted model, selection without query labels, and a portable output directory."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import get_true_label, read_rows, run_card, sample_response, write_rows
from PIL import Image
from typer.testing import CliRunner

import vicl
from vicl.core.records import Response
from vicl.cures.lora import TrainingExample, _LossFunction, add_adapter, train_adapter
from vicl.data.images import load_image_ref, make_image_ref
from vicl.engines.chat import ChatFormatter
from vicl.engines.model_loading import load_network
from vicl.engines.models import resolve_model
from vicl.run.cli import app

pytestmark = pytest.mark.slow

SMALL = {"shots": 4, "contexts": 2, "queries": 24, "max_tokens": 6, "progress": False}
PROMPTS = {"remedies": "instruction,calibration,context", "shots": 2, "contexts": 2, "progress": False}


@pytest.fixture(scope="module")
def data():
    return vicl.load_data("builtin", "color,shape", "complex")


@pytest.fixture(scope="module")
def unusual(data):
    return data.query("task == 'color' and role == 'query' and subset == 'counterfactual'").drop_duplicates("label")


@pytest.fixture(scope="module")
def cured(data, tmp_path_factory):
    """`cured(kind)` returns the cached cure of that planted model on the color task."""

    @functools.cache
    def cure(kind):
        steps = 60 if kind == "blind" else None
        return vicl.cure(f"planted:{kind}", data, tmp_path_factory.mktemp(kind), tasks="color", steps=steps, **SMALL)

    return cure


def test_cure_selects_short_context_for_habit_model_and_prefills_once(cured, unusual):
    table = (cure := cured("habit")).table.set_index("remedy")
    assert list(table.index) == ["none", "instruction", "calibration", "context", "adapter"]
    assert list(table.index[table["chosen"]]) == ["context"] and table.loc["context", "shots"] <= 2
    assert table.loc["none", "counterfactual"] == 0 and table.loc["context", "counterfactual_low"] > 0.6
    assert "distilled" in table.loc["adapter", "about"] and table.loc["adapter", "counterfactual"] > 0.8
    assert table.loc["context", "tokens"] > table.loc["adapter", "tokens"] and (table["seconds"] > 0).all()
    assert "Planted models are controls" in (cure.folder / "README.md").read_text()
    assert not list(cure.folder.glob("adapter*"))

    with vicl.load_cure(cure.folder) as loaded:
        assert [loaded.ask(path) for path in unusual["image"]] == list(unusual["label"])
        assert loaded.ask(Image.open(unusual["image"].iloc[0])) == unusual["label"].iloc[0]
        with pytest.raises(vicl.ViclError, match="parses as a special token"):
            loaded.ask(unusual["image"].iloc[0], "<image> Which?")
        assert loaded._engine.prefills == 1 and loaded.table.equals(cure.table)
    [saved_message], [full_message] = (
        json.loads((cure.folder / "messages.json").read_text()),
        cure.messages(unusual["image"].iloc[0]),
    )
    assert (
        full_message["content"][:-2] == saved_message["content"]
        and full_message["content"][-1]["text"] == cure.card.texts[0]
    )


def test_cure_selects_standalone_adapter_for_stubborn_model(cured, unusual, tmp_path):
    cure = cured("stubborn")
    assert cure.remedy == "adapter" and "labels" in cure.card.finding and list(cure.other_tasks["task"]) == ["shape"]
    moved = shutil.copytree(cure.folder, tmp_path / "moved")
    with vicl.load_cure(moved) as loaded:
        for row in unusual.itertuples():
            assert run_card(moved, row.image) == f"{{{loaded.ask(row.image)}}}" == f"{{{row.label}}}"
    rows = vicl.evaluate(moved, tasks="color", settings="complex", **SMALL | {"shots": 0})
    assert (rows["choice"] == rows["label"]).mean() == cure.table["all"].iloc[-1]


def test_cure_selects_no_remedy_for_blind_model(cured, unusual):
    cure = vicl.load_cure(cured("blind").folder)
    assert cure.remedy is None and not cure.table["chosen"].any() and len(cure.table) == 5
    assert sorted(path.name for path in cure.folder.glob("[!.]*.*")) == ["README.md", "cure.json", "table.csv"]
    with pytest.raises(vicl.ViclError, match="No remedy is chosen"):
        cure.ask(unusual["image"].iloc[0])


@pytest.mark.parametrize("kind", ["habit", "stubborn"])
def test_query_labels_affect_cure_table_but_not_selection(kind, cured, data, tmp_path):
    colors = data[data["task"] == "color"]
    names = sorted(set(colors["label"]))
    rotated_labels = colors["label"].map(dict(zip(names, np.roll(names, 1), strict=True)))
    changed = colors.assign(label=colors["label"].mask(colors["role"] == "query", rotated_labels)).drop(
        columns="subset"
    )
    first, second = cured(kind), vicl.cure(f"planted:{kind}", changed, tmp_path, **SMALL)

    assert first.table[["remedy", "about", "pool", "chosen"]].equals(
        second.table[["remedy", "about", "pool", "chosen"]]
    )
    assert first.card.files == second.card.files != []
    assert all((first.folder / name).read_bytes() == (tmp_path / name).read_bytes() for name in first.card.files)
    assert first.table.query("chosen")["all"].item() > 0.9 and second.table.query("chosen")["all"].item() < 0.1
    assert "do not confirm" in second.card.finding


def test_cure_selects_cheapest_effective_remedy(fake, flock, tmp_path):
    fake.reply = lambda request: Response("{2}", (0.98, 0.02) if get_true_label(request) == "2" else (0.8, 0.2))
    cure = vicl.cure(fake.model, flock, tmp_path / "biased", **PROMPTS)
    assert cure.remedy == "calibration" and vicl.load_cure(cure.folder).ask(flock / "63.png") == "3"

    fake.reply = lambda request: Response(f"{{{get_true_label(request) if request.context else 2}}}", None)
    cure = vicl.cure(fake.model, flock, tmp_path / "heedful", **PROMPTS)
    assert cure.remedy == "instruction" and "calibration" not in set(cure.table["remedy"])
    assert "Look closely" in (cure.folder / "messages.json").read_text()


@pytest.mark.parametrize(
    "reply",
    [
        sample_response,
        lambda request: Response("{3}" if request.context else "{2}", None),
        lambda request: Response("Hm." if get_true_label(request) == "3" and request.context else "{2}", None),
        lambda request: Response(f"{{{get_true_label(request)}}}", None),
    ],
    ids=["guesses", "shifts its answer", "is unreadable where it would be wrong", "needs no cure"],
)
def test_cure_selects_no_remedy_without_real_improvement(reply, fake, flock, tmp_path):
    fake.reply = reply
    assert vicl.cure(fake.model, flock, tmp_path / "cure", **PROMPTS).remedy is None


def test_cure_resumes_with_only_missing_requests(fake, flock, tmp_path):
    uninterrupted, total_request_count = (
        vicl.cure(fake.model, flock, tmp_path / "unbroken", **PROMPTS),
        len(fake.requests),
    )
    fake.requests.clear()
    fake.reply = lambda request: sample_response(request) if len(fake.requests) < 100 else 1 / 0
    with pytest.raises(ZeroDivisionError):
        vicl.cure(fake.model, flock, tmp_path / "cure", **PROMPTS)
    with pytest.raises(vicl.ViclError, match="no finished cure"):
        vicl.load_cure(tmp_path / "cure")
    fake.reply = sample_response
    fake.requests.clear()
    resumed = vicl.cure(fake.model, flock, tmp_path / "cure", **PROMPTS)
    assert len(fake.requests) < total_request_count - 70
    assert resumed.table.drop(columns="seconds").equals(uninterrupted.table.drop(columns="seconds"))


def test_cure_reuses_evaluated_prompt_and_escapes_markup(fake, flock, tmp_path):
    markup_fields = {"task": "legs <b>|", "question": "How many ```legs```?"}
    write_rows(
        flock,
        [row | markup_fields | ({"question": "Legs?"} if n % 4 < 2 else {}) for n, row in enumerate(read_rows(flock))],
    )
    fake.reply = lambda request: Response(f"{{{get_true_label(request) if len(request.pictures) > 1 else 2}}}", None)
    cure = vicl.cure(fake.model, flock, tmp_path / "cure", frame={"turns": True, "system": "Count."}, **PROMPTS)
    evaluated_prompts = {
        request.parts for request in fake.requests if request.query[0] == make_image_ref(flock / "41.png")
    }
    assert cure.ask(flock / "41.png", " Legs? ") == "3" and fake.requests[-1].parts in evaluated_prompts
    assert [message["role"] for message in cure.messages(flock / "41.png", "Legs?")] == [
        "system",
        "user",
        "assistant",
        "user",
    ]
    assert "Feet? Options: 2, 3." in cure.messages(flock / "41.png", "Feet?")[-1]["content"][-1]["text"]
    with pytest.raises(vicl.ViclError, match="Give the question"):
        cure.ask(flock / "41.png")
    assert "<b>" not in (page := (cure.folder / "README.md").read_text()) and "```legs" not in page


def test_cure_preserves_in_memory_model_and_requires_it_on_load(data, unusual, tmp_path):
    model_directory = resolve_model("planted:habit", "hf").folder
    hf_model = transformers.AutoModelForImageTextToText.from_pretrained(model_directory, dtype="float32")
    pair, row = (hf_model, transformers.AutoProcessor.from_pretrained(model_directory)), unusual.iloc[0]
    cure = vicl.cure(pair, data, tmp_path, tasks="color", pool=48, **SMALL | {"queries": 4, "contexts": 1})
    assert cure.ask(row["image"]) == vicl.load_cure(tmp_path, pair).ask(row["image"]) == row["label"]
    assert "in memory" in repr(cure) and hf_model.config.text_config._attn_implementation == "sdpa"
    with pytest.raises(vicl.ViclError, match="Give it again"):
        vicl.load_cure(tmp_path).ask(row["image"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format": 2}, "Upgrade vicl"),
        ({"table": None}, "is damaged"),
        ({"files": ["shot-09.png"]}, "is missing its shot-09.png"),
        ({"model": "planted:blind"}, "not those that this cure was made for"),
        ({"engine": "openai", "engine_options": {"base_url": "https://server.invalid/v1"}}, "To use that server"),
    ],
)
def test_load_cure_rejects_invalid_card(changes, words, cured, unusual, tmp_path, monkeypatch):
    monkeypatch.setattr("vicl.engines.models.ModelSpec.load", lambda *_: pytest.fail("a model was loaded"))
    path = shutil.copytree(cured("habit").folder, tmp_path / "copy") / "cure.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(vicl.ViclError, match=words):
        vicl.load_cure(path.parent).ask(unusual["image"].iloc[0])


def test_load_cure_reads_format_1(unusual):
    cure = vicl.load_cure(Path(__file__).parent / "stored" / "cure-1")
    assert cure.remedy == "context" and list(cure.table["counterfactual"]) == [0, 1]
    assert [part["type"] for part in cure.messages(unusual["image"].iloc[0])[0]["content"]].count("image_url") > 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "Name one of these with --tasks"),
        (["--tasks=colour"], "Did you mean 'color'"),
        (["--tasks=color", "--remedies=adaptor"], "Did you mean 'adapter'"),
        (["--tasks=color", "--pool=10"], "a cure needs 15"),
        (["--tasks=color", "--shots=0"], "at least one"),
        (["--tasks=color", "--contexts=[[a]]"], "draws its own"),
    ],
)
def test_cure_command_rejects_invalid_options_before_writing(options, words, tmp_path):
    error = CliRunner().invoke(app, ["cure", "--model=planted:habit", f"--out={tmp_path}/x", *options]).exception
    assert isinstance(error, vicl.ViclError) and words in str(error) and not any(tmp_path.iterdir())


def test_cure_command_prints_table(fake, flock, tmp_path):
    options = [f"--model={fake.model}", f"--data={flock}", f"--out={tmp_path}/cure", "--shots=2"]
    result = CliRunner().invoke(app, ["cure", *options])
    assert result.exit_code == 0 and all(
        expected_text in result.stdout for expected_text in ("No remedy", "counterfactual", "README.md")
    )


@pytest.mark.parametrize(
    "kind", ["llava", "qwen2.5-vl", "qwen3-vl-moe", "qwen3.5", "internvl3.5", "gemma-3", "gemma-4-e4b"]
)
def test_training_loss_matches_forward_pass_for_every_family(kind, tiny, birds):
    model = resolve_model(tiny(kind), "hf", "float32")
    chat, hf_model = ChatFormatter(model), load_network(model)
    examples = [
        TrainingExample((make_image_ref(birds / f"0{n}.png"), "Legs?"), target)
        for n, target in enumerate(["{2}", "I see {13}"])
    ]
    loss_function = _LossFunction(chat, hf_model)
    for example, loss in zip(examples, loss_function.compute_losses(examples), strict=True):
        target, inputs = (
            loss_function.encode_target(example).tolist(),
            chat.build_inputs(example.prompt, load_image_ref),
        )
        prompt_length = inputs["input_ids"].shape[1]
        forced = {"prefix_allowed_tokens_fn": lambda _, ids: [target[len(ids) - prompt_length]], "do_sample": False}  # noqa: B023
        output = hf_model.generate(
            **inputs, max_new_tokens=len(target), output_logits=True, return_dict_in_generate=True, **forced
        )
        expected = -torch.cat(output.logits).log_softmax(-1)[range(len(target)), target].sum()
        assert float(loss) == pytest.approx(float(expected), rel=1e-4)
    losses = train_adapter(chat, add_adapter(hf_model), examples, steps=4, seed=0)
    assert sum(losses[-4:]) < sum(losses[:4])
