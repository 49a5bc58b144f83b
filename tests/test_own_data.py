"""Class directories, in-memory data, per-question options, and custom columns and settings."""

import datasets
import numpy as np
import pandas as pd
import pillow_heif
import pytest
from helpers import read_rows, save_noise_image, write_rows
from PIL import Image

import vicl
from vicl.core.records import Response
from vicl.data.export import export_data
from vicl.data.images import make_image_ref
from vicl.icl.data_validation import check_data

ASK = "Which animal is it?"


@pytest.fixture
def classes(tmp_path):
    for index in range(12):
        save_noise_image(tmp_path / "pets" / ["cat", "Guinea pig"][index % 2] / f"{index}.png", index)
    (tmp_path / "pets" / "cat" / ".DS_Store").write_text("x")
    (tmp_path / "pets" / "README.txt").write_text("x")
    return tmp_path / "pets"


def list_examples(table):
    return sorted(
        zip((make_image_ref(path).digest for path in table["image"]), table["label"], table["question"], strict=True)
    )


def test_load_data_agrees_on_class_directories_dataset_and_dataframe(classes):
    table = vicl.load_data(classes, question=ASK)
    assert len(table) == 12 and set(table["label"]) == {"cat", "guinea pig"} and "cat/0.png" in set(table["id"])
    dataset = datasets.load_dataset("imagefolder", data_dir=str(classes), split="train", cache_dir=classes.parent / "c")
    dataframe = pd.DataFrame({"photo": [Image.open(path) for path in table["image"]], "animal": table["label"]})
    for source, columns in [
        (dataset, None),
        (dataset.shuffle(seed=0).rename_column("label", "animal"), {"label": "animal"}),
        (dataframe, {"image": "photo", "label": "animal"}),
        (dataframe, {"photo": "image", "animal": "label"}),
    ]:
        assert list_examples(vicl.load_data(source, question=ASK, columns=columns)) == list_examples(table)
    with pytest.raises(vicl.ViclError, match="--question"):
        vicl.load_data(classes)
    with pytest.raises(vicl.ViclError, match="no 'image' column, only: photo, animal"):
        vicl.load_data(dataframe, question=ASK)
    save_noise_image(classes / "stray.png", 99)
    with pytest.raises(vicl.ViclError, match=r"stray\.png is in no class folder"):
        vicl.load_data(classes, question=ASK)


def test_load_data_uses_train_split_as_demonstrations(tmp_path):
    for index in range(8):
        save_noise_image(
            tmp_path / "pets" / ("train" if index < 6 else "test") / "ab"[index % 2] / f"{index}.png", index
        )
    splits = datasets.load_dataset("imagefolder", data_dir=str(tmp_path / "pets"), cache_dir=tmp_path / "c")
    for source in (tmp_path / "pets", splits):
        assert vicl.load_data(source, question=ASK)["role"].value_counts().to_dict() == {"demo": 6, "query": 2}


def test_load_data_passes_hub_config_and_split_to_datasets(classes, monkeypatch):
    calls = []

    def make_directory_loader(function):
        def load(*names, split=None):
            calls.append((*names, split))
            options = {"split": split} if split else {}
            return function("imagefolder", data_dir=str(classes), cache_dir=str(classes.parent / "c"), **options)

        return load

    for name in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, name, make_directory_loader(getattr(datasets, name)))
    table = vicl.load_data("lab/pets/small:train[:8]", question=ASK)
    assert len(table) == 8 and calls[-1] == ("lab/pets", "small", "train[:8]")


def test_load_image_applies_heic_orientation(tmp_path):
    image, exif = Image.linear_gradient("L").resize((64, 128)).convert("RGB"), Image.Exif()
    exif[274] = 6
    image.save(tmp_path / "a.png", exif=exif)
    pillow_heif.from_pillow(image).save(tmp_path / "a.HEIC", exif=exif.tobytes(), quality=95)
    heic, png = (np.asarray(vicl.load_image(tmp_path / name), float) for name in ("a.HEIC", "a.png"))
    assert np.abs(heic - png).mean() < 2


@pytest.fixture
def quiz(tmp_path):
    """Each image has three unique options. The index of the correct option cycles through 0, 1 and 2."""
    rows = [
        {
            "file_name": save_noise_image(tmp_path / "quiz" / f"{n}.png", n).name,
            "question": "Which?",
            "label": f"w{n}x{n % 3}",
        }
        | {"options": " | ".join(f"W{n}x{index}" for index in range(3))}
        for n in range(240)
    ]
    return write_rows(tmp_path / "quiz", rows)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_figure_rendering")
def test_evaluate_prompts_and_scores_with_per_question_options(quiz, fake, tmp_path):
    table = vicl.load_data(quiz)
    assert table["question"][1] == "Which? Options: W1x0, W1x1, W1x2. Put your answer in curly brackets."
    assert table["role"].value_counts().tolist() == [120, 120] and vicl.load_data(table).equals(table)
    assert (
        vicl.load_data(export_data(table, tmp_path / "copy")).drop(columns="image").equals(table.drop(columns="image"))
    )

    fake.reply = lambda request: Response(f"It is {request.spellings[0]}.", (0.8, 0.1, 0.1))
    results = vicl.evaluate(fake.model, quiz, shots=[0, 4], contexts=4, out=tmp_path / "run", progress=False)
    assert all(request.labels[0] in request.query[1].lower() for request in fake.requests)
    assert set(results["chance"]) == {1 / 3} and results["choice"].str.endswith("x0").all()
    [verdict] = vicl.diagnose(results).itertuples()
    assert (
        verdict.dependence < 0.02 and verdict.verdict == "capability-limited"
    )  # position bias is not image dependence
    assert "uneven" not in vicl.make_report(tmp_path / "run").summary


@pytest.mark.parametrize(
    ("label", "options", "outcome"),
    [
        ("dog", '["cat", "dog"]', "dog"),
        ("B", "cat, dog", "dog"),
        ("dog", "cat\ndog", "dog"),
        ("4.0", "2;4", "4"),
        ("1", "cat|dog", "The label '1' is not among the options"),
        ("dog", "['cat' 'dog']", "two or more"),
        ("dog", "cat/dog", "two or more"),
        ("dog", "dog|Dog", "all different"),
        ("dog", "", "The options are empty"),
    ],
)
def test_load_data_parses_and_validates_options(birds, label, options, outcome):
    rows = [
        {"file_name": row["file_name"], "question": "?", "label": "x", "options": "x|y"} for row in read_rows(birds)
    ]
    rows[0] |= {"label": label, "options": options}
    if " " in outcome:
        with pytest.raises(vicl.ViclError, match=f"Row 2: .*{outcome}"):
            vicl.load_data(write_rows(birds, rows))
    else:
        assert vicl.load_data(write_rows(birds, rows))["label"][0] == outcome


@pytest.mark.usefixtures("skip_figure_rendering")
def test_custom_columns_reach_results_and_custom_settings_get_verdicts(birds, fake, tmp_path):
    custom_columns = [
        {"Legs seen": n % 3, "code": f"00{n}", "hard": n > 5, "model": "x", "data": "y", "picture": "z"}
        | {"setting": ["Indoors", "at night"][n // 12]}
        for n in range(24)
    ]
    write_rows(
        birds, [row | extra_columns for row, extra_columns in zip(read_rows(birds), custom_columns, strict=True)]
    )
    vicl.evaluate(fake.model, birds, shots=[0, 2], contexts=1, out=tmp_path / "run", progress=False)
    results = vicl.load_results(tmp_path / "run")
    indices = results["id"].str[:2].astype(int)
    assert results["Legs seen"].equals(indices % 3) and results["hard"].equals(indices > 5)
    assert list(results["code"]) == [f"00{n}" for n in indices] and set(results["model"]) == {fake.model}
    assert results[["own_model", "own_data", "own_picture"]].drop_duplicates().to_numpy().tolist() == [list("xyz")]
    assert set(vicl.diagnose(results)["setting"]) == {"indoors", "at night"}
    assert "custom (at night)" in vicl.make_report(tmp_path / "run").summary
    assert set(vicl.load_data(birds, settings="At Night")["setting"]) == {"at night"}


def test_check_data_suggests_correction_for_misspelled_setting(birds):
    rows = read_rows(birds)
    write_rows(birds, [row | {"setting": "complx" if row is rows[3] else "complex"} for row in rows])
    assert any("Did you mean 'complex'?" in str(problem) for problem in check_data(birds, 0)[1])


@pytest.mark.slow
def test_evaluate_balances_rare_label_and_warns_of_imbalance(tmp_path, fake, caplog):
    labels = ["emu"] * 3 + ["cat", "dog"] * 20
    rows = [
        {"file_name": save_noise_image(tmp_path / f"{n}.png", n).name, "question": "?", "label": x}
        for n, x in enumerate(labels)
    ]
    vicl.evaluate(fake.model, write_rows(tmp_path, rows), shots=16, out=tmp_path / "run", progress=False)
    for request in fake.requests:
        text = "".join(segment for segment in request.context if isinstance(segment, str))
        assert sorted(text.count(f"{{{label}}}") for label in set(labels)) == [1, 7, 8]
    assert "uneven" in caplog.text and "1 of them with the label 'emu'" in vicl.make_report(tmp_path / "run").summary
