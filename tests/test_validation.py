"""Blind validation, screening and the finalized dataset."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from gemini_server import make_png
from helpers import save_noise_image, write_rows
from nbclient import NotebookClient
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook
from PIL import Image
from workshops import annotate_all, write_recipe

import vicl
from vicl import ViclError
from vicl.core.records import Response
from vicl.editing.annotation_widget import NO_FIT, Form
from vicl.editing.annotations import AnnotationSession, read_answers
from vicl.editing.synthetic import DiscPainter
from vicl.editing.workshop import Workshop
from vicl.run.worker import experiment


class Painter:
    """A fake editor. Its nth image depends only on n, and stores the prompt in its PNG metadata."""

    name, paid, settings, count = "made-up", False, {}, 0

    def open(self):
        pass

    def paint(self, prompt, base, seed):
        self.count += 1
        return make_png(self.count, prompt)


@pytest.fixture
def shop(tmp_path):
    """Five frogs, each green and edited to pink."""
    recipe = write_recipe(tmp_path, labels=["green", "pink"], subjects={"frog": "green"}, pictures=5)
    vicl.edit(recipe, tmp_path / "shop", editor=Painter())
    return tmp_path / "shop"


WORK = """
form = _
def find(widget, test):
    return [widget] * test(widget) + [w for child in getattr(widget, "children", ()) for w in find(child, test)]
(options,) = find(form, lambda widget: hasattr(widget, "options"))
undo, passes, fails = find(form, lambda widget: hasattr(widget, "click"))
for turn in range(11):
    options.index = turn % 3
    (passes if turn % 2 else fails).click()
    if turn == 4:
        undo.click()
"""


def capture_widget_messages(directory, annotator):
    """Return every message that the kernel sends to the front end during a scripted run of the real notebook."""
    messages, ids = [], {}

    class Page(NotebookClient):
        def process_message(self, message, *arguments):
            if message["msg_type"] == "comm_open":
                ids[message["content"]["comm_id"]] = f"widget {len(ids)}"
            messages.append((message["msg_type"], message["content"], [bytes(buffer) for buffer in message["buffers"]]))
            return super().process_message(message, *arguments)

    parameters = {"folder": directory.name, "annotator": annotator}
    notebook = parameterize_notebook(load_notebook_node(str(experiment("validate"))), parameters)
    notebook.cells.append(type(notebook)(notebook.cells[-1] | {"source": WORK, "id": "work", "outputs": []}))
    Page(notebook, kernel_name="python3", resources={"metadata": {"path": directory.parent}}).execute()
    text = repr(messages)
    for id, name in ids.items():
        text = text.replace(id, name)
    return text


@pytest.mark.slow
def test_widget_messages_leak_no_intended_labels_or_other_annotations(shop, tmp_path):
    # The options list every label, so a text search cannot detect a leak. Change every hidden field, and compare.
    other = shutil.copytree(shop, tmp_path / "elsewhere" / "shop")
    for index, path in enumerate(sorted((other / "calls").iterdir())):
        call = json.loads(
            path.read_text().replace("green", "\\u0001").replace("pink", "green").replace("\\u0001", "pink")
        )
        call["example"] |= {"subset": "real", "source_type": "edited", "group": "one"}
        path.unlink()
        key = f"{99 - index}"
        path.with_stem(key).write_text(json.dumps(call | {"key": key, "options": ["green", "pink"], "step": "edit"}))
        (other / "pictures" / f"{path.stem}.png").rename(other / "pictures" / f"{key}.png")
    labels = [
        {c.id: c.call.example["label"] for c in Workshop(directory).list_candidates()} for directory in (shop, other)
    ]
    assert all(labels[0][id] != labels[1][id] for id in labels[0])
    annotate_all(shop, "colleague")
    annotate_all(other, "colleague", lambda _: (None, False))

    first, second = capture_widget_messages(shop, "reader"), capture_widget_messages(other, "reader")
    assert first == second and "10 of 10 answered" in first and first.count("PNG") >= 10
    assert not any(word in first for word in ("frog", "Recolor", "counterfactual", "colleague", *labels[0]))


def list_sheet_ids(session):
    ids = []
    while sheet := session.sheet():
        session.answer(sheet.id, "pink", True)
        ids.append(sheet.id)
    return ids


def test_two_concurrent_annotators_get_different_orders_and_third_none(shop):
    with ThreadPoolExecutor(2) as pool:
        first_order, second_order = pool.map(
            list_sheet_ids, [AnnotationSession(shop, "a/../b"), AnnotationSession(shop, "a b")]
        )
    assert first_order != second_order and sorted(first_order) == sorted(second_order) and len(first_order) == 10
    assert [[a.annotator for a in annotations] for annotations in read_answers(Workshop(shop)).values()] == [
        ["a b", "a/../b"]
    ] * 10
    assert AnnotationSession(shop, "third").progress == (0, 0)


def test_annotation_is_saved_immediately_and_undone_in_later_session(shop):
    form, displayed_sheets = Form(AnnotationSession(shop, "reader")), []
    for option, button in [("pink", form.passes), (NO_FIT, form.fails), ("green", form.fails)]:
        displayed_sheets.append(form.sheet)
        form.options.value = option
        button.click()
        (saved,) = read_answers(Workshop(shop))[displayed_sheets[-1].id]
        assert (saved.label or NO_FIT, saved.passed) == (option, button is form.passes)
    reopened_form = Form(AnnotationSession(shop, " Reader"))
    assert reopened_form.sheet == form.sheet and "3 of 10" in reopened_form.status.value
    for sheet in reversed(displayed_sheets):
        reopened_form.undo.click()
        assert (
            reopened_form.sheet == sheet
            and reopened_form.picture.value == sheet.picture
            and reopened_form.options.value is None
        )
    assert not read_answers(Workshop(shop)) and reopened_form.undo.disabled


def test_form_shows_save_error_and_keeps_current_image(shop):
    form = Form(AnnotationSession(shop, "reader"))
    shutil.rmtree(shop / "answers")
    (shop / "answers").touch()
    sheet, form.options.value = form.sheet, "pink"
    form.passes.click()
    assert "Cannot write" in form.status.value and form.sheet == sheet and form.desk.progress == (0, 10)


def test_form_escapes_user_text(tmp_path):
    recipe = write_recipe(tmp_path, question="<img src=x>?", checks=["<script>1</script>"], pictures=1)
    vicl.edit(recipe, tmp_path, editor=Painter(), max_calls=1)
    form = Form(AnnotationSession(tmp_path, "<b>me"))
    assert "&lt;img" in form.question.value and "&lt;script" in form.checks.value and "&lt;b" in form.status.value
    with pytest.raises(ViclError, match="Give your name"):
        vicl.validate(tmp_path, " ")


def test_finalize_table_4_matches_worked_example(shop):
    edits = [candidate.id for candidate in Workshop(shop).list_candidates() if candidate.call.step == "edit"]
    annotations = {
        "one": [("pink", True), ("pink", True), ("green", True), ("green", True), ("pink", True)],
        "two": [("pink", True), ("pink", False), ("green", True), ("pink", True)],
    }
    for name, answers in annotations.items():
        for id, answer in zip(edits, answers, strict=False):
            AnnotationSession(shop, name).answer(id, *answer)
    final = vicl.finalize(shop)
    # Three of four labels agree. Chance is 2/4 × 3/4 + 2/4 × 1/4 = 1/2, so kappa is 1/2.
    assert final.table.iloc[0].tolist() == ["counterfactual", "color", 1, 3, 4, 25.0, 75.0, 0.5, 75.0, 1, 0, 1]
    assert final.table.iloc[1][["subset", "candidates", "waiting"]].tolist() == ["real", 0, 5]
    assert pd.read_csv(shop / "tables" / "table04_validation.csv")["acceptance (%)"][0] == 25
    assert list(vicl.load_data(final.folder)["id"]) == [f"color/{edits[0][:12]}"]


def test_finalize_requires_two_distinct_annotators_and_unanimity(shop):
    annotate_all(shop, "Reader")
    shutil.copytree(next((shop / "answers").iterdir()), shop / "answers" / "a copy")
    annotate_all(shop, "reader ")
    with pytest.raises(ViclError, match="No image is accepted yet"):
        vicl.finalize(shop)
    third = AnnotationSession(shop, "third")
    annotate_all(shop, "second")
    third.answer(third.sheet().id, None, True)
    assert len(vicl.load_data(vicl.finalize(shop).folder)) == 9


def test_changed_question_or_image_invalidates_annotations(shop, tmp_path):
    annotate_all(shop, "one"), annotate_all(shop, "two")
    save_noise_image(Workshop(shop).list_candidates()[0].path, 500)
    assert vicl.finalize(shop).table["kept"].sum() == 9
    fields = {"labels": ["green", "pink"], "subjects": {"frog": "green"}, "pictures": 5}
    vicl.edit(write_recipe(tmp_path, question="What color is the sky?", **fields), shop, editor=Painter())
    assert AnnotationSession(shop, "one").progress == (0, 10)
    vicl.edit(write_recipe(tmp_path, **fields), shop, editor=Painter())
    assert AnnotationSession(shop, "one").progress == (9, 10)


def test_screen_excludes_images_and_does_not_count_as_annotator(shop, fake):
    fake.reply = lambda request: Response("{pink}", tuple(float(label == "pink") for label in request.labels))
    screening = vicl.screen(shop, fake.model, progress=False)
    assert list(screening["set_aside"]) == list(screening["label"] == "green") and AnnotationSession(
        shop, "one"
    ).progress == (
        0,
        5,
    )
    assert {json.loads(path.read_text())["kind"] for path in shop.glob("screens/*.json")} == {"model-labelled"}
    annotate_all(shop, "one")
    with pytest.raises(ViclError, match="No image is accepted yet"):
        vicl.finalize(shop)
    annotate_all(shop, "two")
    assert vicl.finalize(shop).table[["kept", "set aside (model-labelled)"]].to_numpy().tolist() == [[5, 0], [0, 5]]
    annotate_all(shop, "one", include_screened=True), annotate_all(shop, "two", include_screened=True)
    assert vicl.finalize(shop).table["kept"].sum() == 10


@pytest.mark.slow
def test_final_dataset_is_capped_and_omits_sources_prompts_and_names(tmp_path):
    fields = {"subject": "emu", "label": 2, "prior_label": 2}
    rows = [{"file_name": save_noise_image(tmp_path / "own" / f"{n}.png", 900 + n).name, **fields} for n in range(41)]
    recipe = write_recipe(tmp_path, "counting", pictures=41, edited=2, edit_to=[3])
    vicl.edit(recipe, workspace := tmp_path / "shop", source=write_rows(tmp_path / "own", rows), editor=Painter())
    annotate_all(workspace, "script one"), annotate_all(workspace, "script two")
    data = vicl.load_data(directory := vicl.finalize(workspace).folder)
    assert data.groupby(["label", "subset", "source_type"]).size().to_dict() == {
        ("2", "real", "regenerated"): 40,
        ("3", "counterfactual", "edited"): 2,
    }
    assert set(zip(data["prior_cues"], data["grounding_cues"], data["caption"], strict=True)) == {
        ("emu", "leg", "The emu.")
    }
    assert data["group"].nunique() < 42 and data.groupby("group")["role"].nunique().max() == 1
    sources = {vicl.load_image(path).tobytes() for path in (tmp_path / "own").glob("*.png")}
    assert all(
        Image.open(path).size == (512, 512) and Image.open(path).tobytes() not in sources for path in data["image"]
    )
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert len(files) == 43 and not any(
        word in path.read_bytes() for path in files for word in (b"photograph", b"script")
    )


def test_finalize_overwrites_only_its_unmodified_output(shop):
    annotate_all(shop, "one"), annotate_all(shop, "two")
    directory = vicl.finalize(shop).folder
    assert len(vicl.load_data(vicl.finalize(shop, cap=2).folder)) == len(list(directory.glob("images/*"))) == 4
    (directory / "metadata.jsonl").write_text(
        edited := (directory / "metadata.jsonl").read_text().replace("frog", "toad")
    )
    for out in (directory, shop):
        with pytest.raises(ViclError, match="Choose another --out"):
            vicl.finalize(shop, out)
    assert (directory / "metadata.jsonl").read_text() == edited


def test_format_1_workspace_loads_and_resumes_without_editor_calls(tmp_path):
    workspace = shutil.copytree(Path(__file__).parent / "stored" / "workshop-1", tmp_path / "shop")
    assert vicl.edit(workspace / "recipe.yaml", workspace, editor=DiscPainter()).made == 0
    assert AnnotationSession(workspace, "first script").progress == (2, 2)
    assert sorted(vicl.load_data(vicl.finalize(workspace).folder)["label"]) == ["green", "pink"]
