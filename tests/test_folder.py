import json
import unicodedata

import pandas as pd
import pytest
from helpers import read_rows, save_noise_image, write_rows

from vicl.core.errors import ViclError
from vicl.data import image_directory as folder_module
from vicl.data import table as table_module
from vicl.data.sources import load_data
from vicl.data.value_parsing import normalize_label

CLEAN = """file_name,question,label,prior_label,group
sub/émeu 1.png,Which?,4,4,1
b.png,Which?,pink,4,1
c.png,Which?,none,none,2
d.png,Which?,NA,4,2
"""


@pytest.fixture
def load(tmp_path):
    for seed, name in enumerate(["sub/émeu 1.png", "b.png", "c.png", "d.png"]):
        save_noise_image(tmp_path / name, seed)

    def load(text, name="metadata.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_data(tmp_path / name, **options)

    return load


def test_load_data_reads_valid_csv(load, tmp_path):
    table = load(CLEAN)
    assert list(table["label"]) == ["4", "pink", "none", "na"] and table.attrs["name"] == tmp_path.name
    assert list(table["subset"]) == ["real", "counterfactual"] * 2
    assert set(table["question"]) == {"Which? Options: 4, na, none, pink. Put your answer in curly brackets."}
    assert load_data(tmp_path).equals(table) and load_data(table).equals(table)


SAME = {
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "old mac": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace(";4;", ";4,0;"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "header": CLEAN.replace("file_name,question,label,prior_label", "File Name ,QUESTION,Label,Prior-Label"),
    "title and empty rows": "My birds\n\n" + CLEAN.replace("\n", "\n,,,,\n \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace("group,", "group"),
    "joined files": CLEAN.replace("c.png", CLEAN.splitlines()[0] + "\nc.png"),
    "numbers and case": CLEAN.replace(",4,4,1", ",4.0,4.00E+00,1.0").replace("pink", "Pink"),
    "full width": CLEAN.replace(",4,4", ",\uff14,4").replace("pink", "\uff50ink"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "invisible characters": CLEAN.replace("u 1", "u\xa01").replace("b.png", "b.png\0").replace("pink", "pi\u200bnk"),
}


@pytest.mark.parametrize("name", SAME)
def test_load_data_normalizes_csv_variants(load, name):
    assert load(SAME[name]).equals(load(CLEAN))


def test_load_data_reads_jsonl_like_csv(load):
    header, *records = (line.split(",") for line in CLEAN.splitlines())
    rows = [dict(zip(header, line, strict=True)) for line in records]
    rows[0] |= {"label": 4.0, "group": 1, "caption": None, "notes": {"by": "me"}}
    assert load("\r\n\r\n".join(map(json.dumps, rows)), "metadata.jsonl").equals(load(CLEAN))


REFUSED = {
    "not UTF-8": CLEAN.encode("cp1252"),
    "no header row": "",
    "lists no images": CLEAN.splitlines()[0],
    "no 'question' column": CLEAN.replace("question", "text"),
    "looks like 'prior_label'": CLEAN.replace("prior_label", "prior_lable"),
    "two 'label' columns": CLEAN.replace("group", "Label"),
    "Row 3: It has more cells": CLEAN.replace("Which?,pink,4,1", "Which, then?,pink,4,"),
    "Row 3: A quotation mark": CLEAN.replace("Which?,pink", '"Which?,pink'),
    "Row 3: The label '4.' is '4' elsewhere": CLEAN.replace("pink", "4."),
    "Row 3: The group is #REF!": CLEAN.replace("pink,4,1", "pink,4,#REF!"),
    "Row 3: The label is #N/A": CLEAN.replace("pink", "#N/A"),
    "Row 3: The label '{pink}' holds a curly": CLEAN.replace("pink", "{pink}"),
    "Row 3: The file_name is empty": CLEAN.replace("b.png", ""),
    "Row 3: .* image .*b.png": CLEAN.replace("b.png", "b" * 300 + "/b.png"),
    "Row 6: The question is empty": CLEAN + "Total,,8,,",
    "Row 2: Unknown role '1'": CLEAN.replace("group", "role"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_load_data_rejects_invalid_csv_with_reason(load, message):
    with pytest.raises(ViclError, match=message):
        load(REFUSED[message])


def test_load_data_reads_commas_quotes_and_newlines_in_question(load):
    table = load(CLEAN.replace("Which?", '"Say ""which"",\r\nin {...}, please, now"'))
    assert set(table["question"]) == {'Say "which",\nin {...}, please, now'}


def test_load_data_matches_file_name_case_insensitively(load, tmp_path):
    assert load(CLEAN.replace("b.png", "B.PNG"))["image"][1] == str(tmp_path / "b.png")


def test_setting_filter_still_rejects_unknown_setting(load):
    text = "file_name,question,label,setting\nb.png,?,1,simple\nc.png,?,1,Complex\nd.png,?,1,simpel"
    with pytest.raises(ViclError, match="Row 4: Unknown setting 'simpel'"):
        load(text, settings="simple")
    assert list(load(text.replace("simpel", "simple"), settings="simple")["id"]) == ["b.png", "d.png"]


@pytest.mark.parametrize("text", ["4.5", "1,000", "007", "1e5", "m²", "c++", "-"])
def test_normalize_label_preserves_distinct_values(text):
    assert normalize_label(text) == text


def test_id_equal_to_group_name_does_not_join_group(load):
    table = load("file_name,question,label,id,group\nb.png,?,1,1,\nc.png,?,1,NA,1\nd.png,?,1,Z,")
    assert table["group"].is_unique and load_data(table).equals(table)


def test_image_with_two_questions_gets_two_ids_and_one_role(load):
    table = load("file_name,question,label\nb.png,A?,1\nb.png,B?,2\nc.png,A?,1\nc.png,B?,2")
    assert table["id"].is_unique and list(table.groupby("image")["role"].nunique()) == [1, 1]


@pytest.mark.parametrize(
    ("module", "limit", "message"),
    [
        (folder_module, "MAX_ROWS", "more than 3 rows"),
        (folder_module, "MAX_BYTES", "is larger than"),
        (table_module, "MAX_ROWS", "takes from 1 to 3"),
        (table_module, "MAX_LABELS", "4 different labels"),
    ],
)
def test_load_data_enforces_size_limits(load, monkeypatch, module, limit, message):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(ViclError, match=message):
        load(CLEAN)


def test_load_data_rejects_invalid_source(tmp_path):
    for source, message in [
        (tmp_path, "has no metadata"),
        ("papr", "Did you mean 'paper'"),
        (pd.DataFrame(), "0 rows"),
    ]:
        with pytest.raises(ViclError, match=message):
            load_data(source)


def test_load_data_flags_frequent_labels_differing_only_in_case(birds, caplog):
    def write_labels(*labels):
        return write_rows(
            birds, [row | {"label": labels[n % 4], "prior_label": ""} for n, row in enumerate(read_rows(birds))]
        )

    with pytest.raises(ViclError, match="'A' and 'a' both occur often"):
        load_data(write_labels("A", "b", "a", "b"))
    assert set(load_data(write_labels("Pink", "Red", "Pink", "Red"))["label"]) == {"pink", "red"} and not caplog.text
    table = load_data(write_labels("Pink", "red", "pink", "red"))
    load_data(table.assign(label=["March", "may", "march", "may"] * 6))
    assert "'Pink' and 'pink' both occur often" in caplog.text and "'March' and 'march'" in caplog.text


def test_load_data_rejects_groups_differing_by_trailing_period(birds):
    rows = read_rows(birds)
    rows[0]["group"], rows[1]["group"] = "avocet", "avocet."
    with pytest.raises(ViclError, match=r"Row 3: The group 'avocet\.' is 'avocet' elsewhere"):
        load_data(write_rows(birds, rows))
