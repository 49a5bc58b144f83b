"""Each control condition, checked in the prompt that the engine receives."""

from collections import Counter

import pytest
from helpers import read_rows, save_noise_image, write_rows

import vicl
from vicl.core.records import ImageRef
from vicl.data.images import load_image_ref, make_image_ref
from vicl.run.sweep import expand_sweep

QUESTION_TEXT = "How many legs? Options: 2, 3. Put your answer in curly brackets."
POINTER = "\nLook at the picture above.\nQuestion: "


@pytest.fixture
def study(birds):
    """The `birds` dataset as a counting task, plus a simple setting and a color task that reuses its images."""
    metadata = {"task": "counting", "prior_cues": "emu", "caption": "An emu."}
    rows = [row | metadata for row in read_rows(birds)]
    color_rows = [
        row
        | {"task": "color", "question": "Color?", "label": ["red", "pink"][n % 2], "prior_label": "", "group": f"g{n}"}
        for n, row in enumerate(rows)
    ]
    for task, question, labels in [("counting", "Circles?", "78"), ("color", "Hue?", ["red", "pink"])]:
        for n in range(12):
            name = save_noise_image(birds / f"{task}{n}.png", [len(task), n]).name
            rows.append(
                {"file_name": name, "task": task, "setting": "simple", "question": question, "label": labels[n % 2]}
            )
    return write_rows(birds, rows + color_rows)


@pytest.fixture
def ask(fake, study, monkeypatch):
    """Return a function that collects a condition's requests, for a model family that samples by default."""
    (study.parent / "fake-model" / "config.json").write_text('{"model_type": "qwen3_5"}')

    def collect_requests(condition, **changes):
        fake.requests.clear()
        arguments = {"shots": 4, "contexts": 3, "tasks": "counting", "settings": "complex", "progress": False} | changes
        assert set(vicl.evaluate(fake.model, study, condition=condition, **arguments)["condition"]) == {condition}
        return list(fake.requests)

    return collect_requests


def list_images(request):
    return request.context[::2]


def list_texts(request):
    return request.context[1::2]


def test_shuffled_labels_preserves_images_and_label_counts(ask):
    for standard, shuffled in zip(ask("standard"), ask("shuffled-labels"), strict=True):
        assert (list_images(shuffled), shuffled.query) == (list_images(standard), standard.query)
        assert list_texts(shuffled) != list_texts(standard) and Counter(list_texts(shuffled)) == Counter(
            list_texts(standard)
        )
    assert list_texts(ask("shuffled-labels", shots=1)[0]) != list_texts(ask("standard", shots=1)[0])


def test_blank_condition_replaces_only_demonstration_images(ask, fake):
    for standard, blank in zip(ask("standard"), ask("blank-pictures"), strict=True):
        assert (list_texts(blank), blank.query) == (list_texts(standard), standard.query) and len(
            list_images(blank)
        ) == 4
        assert all(load_image_ref(image).getcolors() == [(512**2, (255, 255, 255))] for image in list_images(blank))
    assert fake.decoding.name == "greedy"


def test_vision_only_removes_every_question(ask):
    for standard, vision_only in zip(ask("standard"), ask("vision-only"), strict=True):
        assert vision_only.pictures == standard.pictures and vision_only.query[1] == POINTER
        assert list(list_texts(vision_only)) == [text.replace(QUESTION_TEXT, "") for text in list_texts(standard)]


def test_language_prior_modifies_only_query(ask, fake):
    for standard, language_prior in zip(ask("standard"), ask("language-prior"), strict=True):
        assert language_prior.context == standard.context and language_prior.query == (
            standard.query[0],
            f"{POINTER}The emu usually has 2 legs. {QUESTION_TEXT}",
        )
    assert fake.decoding.temperature == 0.7


def test_caption_only_sends_no_image(ask):
    [request] = ask("caption-only", shots=0)  # the same caption and question make one request
    assert not request.pictures and request.query == ("Picture: An emu.", POINTER + QUESTION_TEXT)
    assert not any(isinstance(part, ImageRef) for request in ask("caption-only") for part in request.parts)


@pytest.mark.parametrize(
    ("condition", "questions"),
    [
        ("demos:simple", {"Circles"}),
        ("demos:color/simple", {"Hue"}),
        ("demos:color", {"Color"}),
        ("demos:color/mixed", {"Hue", "Color"}),
    ],
)
def test_cross_task_demonstrations_exclude_query_images(ask, study, condition, questions):
    requests, data = ask(condition, shots=2, contexts=10), vicl.load_data(study, "counting", "complex")
    assert {
        text.removeprefix(POINTER).partition("?")[0] for request in requests for text in list_texts(request)
    } == questions
    assert {(request.query[1], request.labels) for request in requests} == {(POINTER + QUESTION_TEXT, ("2", "3"))}
    queries = set(map(make_image_ref, data.loc[data["role"] == "query", "image"]))
    assert not queries & {image for request in requests for image in list_images(request)}


def test_thinking_changes_decoding_but_not_prompt(ask, fake):
    assert ask("standard") == ask("thinking") and (fake.decoding.max_tokens, fake.decoding.temperature) == (1024, 1.0)


def test_condition_skips_inapplicable_tasks(ask):
    assert ask("language-prior", tasks=None, settings=None) == ask("language-prior")
    with pytest.raises(vicl.ViclError, match="needs prior_label and prior_cues"):
        ask("language-prior", tasks="color")


@pytest.mark.parametrize(
    ("name", "hint"),
    [("shufled-labels", "shuffled-labels"), ("demos:colour", "color"), ("demos:color/easy", "setting 'easy'")],
)
def test_evaluate_rejects_unknown_condition(ask, name, hint):
    with pytest.raises(vicl.ViclError, match=hint):
        ask(name)


def test_expand_sweep_applies_overrides_to_extra_grids():
    extra_grids = [
        {"models": ["b"], "condition": ["vision-only", "blank-pictures"], "tasks": ["counting"]},
        {"experiment": "masking"},
    ]

    def list_jobs(**overrides):
        entries = expand_sweep({"models": ["a", "b"], "shots": 0, "also": extra_grids}, overrides)[1]
        return [f"{entry.job.model} {entry.job.condition} {entry.notebook}" for entry in entries]

    assert len(list_jobs()) == 6 and list_jobs(models=["c"]) == ["c standard evaluate", "c standard masking"]
    assert list_jobs(models=["b"], condition="vision-only") == ["b vision-only evaluate"] * 2
    assert list_jobs(models=["b"], tasks="color") == ["b standard evaluate", "b standard masking"]
