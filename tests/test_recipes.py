"""Recipes and their source images, through dry runs."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import save_noise_image, write_rows
from published import write_all
from workshops import write_recipe

import vicl
from vicl import ViclError
from vicl.editing.captions import parse_caption
from vicl.editing.plan import Maker, choose_originals, make_chains
from vicl.editing.recipes import RECIPES, read_recipe
from vicl.editing.source_images import read_originals


def plan_calls(recipe, *sources):
    recipe = read_recipe(recipe)
    chains = make_chains(recipe, choose_originals(recipe, sources or recipe.source)[0], Maker("m", {}), Maker("m", {}))
    return [call for chain in chains for call in (chain.first, *chain.edits.values())]


def describe_sources(originals):
    return sorted((original.name, original.subject, original.label, original.other) for original in originals)


@pytest.mark.parametrize("task", ["color", "shape"])
def test_color_and_shape_recipes_generate_ten_images_per_subject(task):
    calls = plan_calls(task)
    for label in read_recipe(task).labels:
        kinds = [(call.step, call.example["subset"]) for call in calls if call.example["label"] == label]
        assert sorted(kinds) == [("edit", "counterfactual")] * 50 + [("generate", "real")] * 10
    assert len({call.example["group"] for call in calls}) == 60
    assert all(call.example["label"] in call.prompt for call in calls if call.step == "edit")
    cue_words = [(call.example["prior_cues"] + call.example["caption"]).split() for call in calls]
    assert not any(label in words for words in cue_words for label in read_recipe(task).labels)


def test_counting_recipe_marks_edit_to_prior_count_as_real(tmp_path, monkeypatch):
    monkeypatch.chdir(write_all(tmp_path, pairs=2))
    calls = plan_calls("counting")
    emu = {call.example["label"]: (call.step, call.example["subset"]) for call in calls if " emu" in call.prompt}
    assert len(calls) == 8 * 5
    assert emu == dict.fromkeys("145", ("edit", "counterfactual")) | {
        "2": ("edit", "real"),
        "3": ("regenerate", "counterfactual"),
    }


def test_direction_recipe_uses_each_cardinal_egoorientbench_image_once(tmp_path):
    directions, records = ["front", "front right", "left", "back", "right", "back left"], []
    for index, direction in enumerate(directions):
        save_noise_image(tmp_path / "pictures" / f"{index}.jpg", index)
        for kind in ("choose" if index % 2 else "general_complex", "freeform", "general_binary"):
            image = f"./pictures/{index}.jpg"
            records.append(
                {
                    "type": kind,
                    "image": image,
                    "original_label": direction,
                    "label": "yes",
                    "category_name": "fire_truck",
                }
            )
    (tmp_path / "benchmark.json").write_text(json.dumps(records))
    calls = plan_calls(write_recipe(tmp_path, "direction", edited=3), tmp_path)
    real = [(call.base, call.example["label"]) for call in calls if call.example["subset"] == "real"]
    assert real == [
        ("pictures/0.jpg", "front"),
        ("pictures/3.jpg", "back"),
        ("pictures/2.jpg", "left"),
        ("pictures/4.jpg", "right"),
    ]
    assert [call.example["label"] for call in calls if call.example["subset"] != "real"] == ["up", "down"] * 3
    assert {call.example["question"] for call in calls} == {"Seen from the camera, which way is the fire truck facing?"}
    (tmp_path / "pictures" / "4.jpg").unlink()
    with pytest.raises(ViclError, match=r"4\.jpg does not exist"):
        plan_calls("direction", tmp_path / "benchmark.json")


def test_spatial_recipe_reads_four_source_files_in_one_directory(tmp_path):
    def make_records(directory, name, caption):
        return [{"image_path": f"data/{directory}/{name}.jpeg", "caption_options": [caption, "A wrong one on a table"]}]

    files = {
        "controlled_images_dataset": make_records(
            "controlled_images", "beer-bottle_under_armchair", "A beer bottle under a armchair"
        ),
        "controlled_clevr_dataset": make_records(
            "controlled_clevr", "mug_in-front_of_knife", "A mug in front of a knife"
        ),
        "coco_qa_two_obj": [[139, "A photo of a tv to the left of a dining table", "A photo of a tv above a bed"]],
        "vg_qa_two_obj": [
            ["139", "A photo of a boy to the behind of an oven", ""],
            ["7", "A photo of a cat on the left", ""],
        ],
    }
    for name, records in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(records))
    originals = [original for original in read_originals(tmp_path, read_recipe("spatial")) if original.label]
    assert describe_sources(originals) == [
        ("controlled_clevr/mug_in-front_of_knife.jpeg", "mug", "front", "knife"),
        ("controlled_images/beer-bottle_under_armchair.jpeg", "beer bottle", "bottom", "armchair"),
        ("val2017/000000000139.jpg", "tv", "left", "dining table"),
        ("vg_images/139.jpg", "boy", "behind", "oven"),
    ]
    assert [original.group for original in originals] == [None, "mug, knife", "beer bottle, armchair", None]
    for index, original in enumerate(originals):
        save_noise_image(original.path, index)
    assert "3 of the source's 5" in repr(vicl.edit("spatial", tmp_path, source=tmp_path, dry_run=True))


@pytest.mark.parametrize(
    ("caption", "parts"),
    [
        ("A photo of a cup on top of a cell phone.", ("cup", "top", "cell phone")),
        ("A photo of a bird below an airplane", ("bird", "bottom", "airplane")),
        ("A photo of a car to the front of a bus", ("car", "front", "bus")),
        ("A photo of a onion on the right of a front door", ("onion", "right", "front door")),
        ("A photo of a man beside a door", None),
    ],
)
def test_parse_caption_extracts_subject_relation_and_object(caption, parts):
    assert parse_caption(caption) == parts


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("list.json", "[[1, 2", "Cannot read"),
        ("list.json", '{"images": []}', "Record 1 of .* is not in the format"),
        ("list.json", '[[1, "A mug on a table", ""]]', "could be COCO-spatial or GQA-spatial"),
        ("list.json", "[]", "None of the 0 source images"),
        (
            "metadata.csv",
            "file_name,label\n0.png,2",
            "no 'subject' column. It needs the columns: file_name, label, subject",
        ),
        ("metadata.csv", "file_name,label,subject\n0.png,2,", "Row 2 of .*The subject is empty"),
        ("metadata.csv", "file_name,label,subject\n0.png,two,emu", "Row 2 of .*Unknown label 'two'"),
        ("metadata.csv", "file_name,label,subject\n0.png,2,emu,2,big", "Row 2 of .*more cells"),
        ("metadata.csv", "file_name,label,subject\n1.png,2,emu", "1.png does not exist"),
    ],
)
def test_invalid_source_raises_specific_error(name, text, message, tmp_path):
    save_noise_image(tmp_path / "0.png", 0)
    (tmp_path / name).write_text(text)
    with pytest.raises(ViclError, match=message):
        plan_calls("counting", tmp_path / name)


def test_source_plan_is_unchanged_by_spreadsheet_export_and_move(tmp_path):
    save_noise_image(tmp_path / "a" / "emu.png", 0)
    write_rows(tmp_path / "a", [{"file_name": "emu.png", "subject": "emu", "label": 2, "prior_label": 2}])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b" / "metadata.csv").write_text(
        "\ufeffMy birds\r\nFile Name;Subject;Label;Prior label\r\nemu.png;emu ;2,0;2\r\n"
    )
    assert plan_calls("counting", tmp_path / "a") == plan_calls("counting", tmp_path / "b")


def test_larger_image_count_extends_previous_selection(tmp_path):
    rows = [
        {"file_name": save_noise_image(tmp_path / f"{n}.png", n).name, "subject": "emu", "label": 2 + n % 2}
        for n in range(12)
    ]
    write_rows(tmp_path, rows)
    smaller_plan, larger_plan = (
        plan_calls(write_recipe(tmp_path, "counting", pictures=count), tmp_path) for count in (2, 5)
    )
    assert len(smaller_plan) == 4 * 5 and larger_plan[: len(smaller_plan)] == smaller_plan


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lables": ["a"]}, "Did you mean 'labels'"),
        ({"subjects": {"frog": "gren"}}, "Unknown label 'gren'. Did you mean 'green'"),
        ({"subjects": ["frog"]}, "'frog' has no prior"),
        ({"subjects": {"frog": "green", "Frog": "pink"}}, "'Frog' is given twice"),
        ({"labels": ["green"]}, "at least 2"),
        ({"edit_to": ["blue"]}, "Unknown label 'blue'"),
        ({"edit": "Make the $animal $label."}, r"`edit` has no \$animal .* It can use: \$label"),
        ({"edit": "Recolor the $subject."}, "the same for two labels"),
        ({"edit": "Make it $label for 5 $."}, r"Write \$\$"),
        ({"question": "Is it $prior?"}, r"`question` has no \$prior"),
        ({"edit": None}, "'edit' is missing"),
        ({"pictures": 10**9}, "less than or equal to 1000"),
        ({"generate": None}, "Give them with --source"),
        ({"propose": "Which?"}, "each label needs a `relation`"),
    ],
)
def test_invalid_recipe_raises_specific_error(changes, message, tmp_path):
    with pytest.raises(ViclError, match=message):
        plan_calls(write_recipe(tmp_path, **changes))


def test_custom_recipe_reads_yes_and_no_labels_as_strings(tmp_path):
    (path := tmp_path / "lamps.yaml").write_text(
        "task: Lamps\nquestion: Is the $subject lit?\nlabels: [Yes, No]\nsubjects: {candle: yes, bulb: NO}\n"
        "pictures: 1\ngenerate: One $subject. Lit, $label.\nedit: Change it. Lit, $label.\nchecks: It is sharp.\n"
    )
    assert [(call.task, call.example["label"], call.example["subset"]) for call in plan_calls(path)] == [
        ("lamps", "yes", "real"),
        ("lamps", "no", "counterfactual"),
        ("lamps", "no", "real"),
        ("lamps", "yes", "counterfactual"),
    ]


def test_documented_recipe_produces_expected_prompt(tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "editing.md").read_text(encoding="utf-8")
    (tmp_path / "fruit.yaml").write_text(page.partition("```yaml")[2].partition("```")[0])
    assert (
        plan_calls(tmp_path / "fruit.yaml")[1].prompt == "The banana is yellow. Make it red, and change nothing else."
    )


@pytest.mark.parametrize("task", RECIPES)
def test_read_recipe_accepts_bom_and_crlf(task, tmp_path):
    (path := tmp_path / "copy.yaml").write_text(RECIPES[task].read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_recipe(path) == read_recipe(task) and read_recipe(task).task == task
