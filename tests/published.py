"""Small synthetic copies of the published data sets, in their schemas.

`python tests/published.py DIR` writes them all. From DIR, `--data paper`, `paper-expanded` and `vlms-are-biased` read
these copies, because `datasets` prefers a directory with the data set's name; `--data arrow` reads the Arrow files.
"""

import io
import sys
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from PIL import Image

PAPER, STRESS_TEST = "kunwang0129/visual-reasoning", "kunwang0129/visual-reasoning-stresstest"
BIASED = "anvo25/vlms-are-biased"
IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
LENS = "kunwang0129/visual-reasoning-lens"
TEXTS = dict.fromkeys(["ID", "topic", "prompt", "ground_truth", "expected_bias"], pa.string())
SCHEMA = pa.schema(TEXTS | {"image": IMAGE, "pixels": pa.int64(), "verified": pa.bool_()})  # required columns only
LENS_SCHEMA = SCHEMA.append(pa.field("distract", pa.string()))
STRESS_SCHEMA = LENS_SCHEMA.append(pa.field("image_path", pa.string())).append(pa.field("task", pa.string()))
# By config: the question, the prior label, the counterfactual label, and the lens set's subject name.
CONFIGS = {
    "counting": ("How many legs does this animal have?", "4", "5", "giraffe 3 2 1152"),
    "color_identification": ("What color is this animal?", "Pink", "Green", "Flamingo"),
    "shape_identification": ("What shape is this sign?", "Octagon", "Circle", "STOP"),
    "direction": ("Which way is the horse facing?", "Left", "Up", None),
    "relation": ("Where is the mug relative to the armchair?", "Left", "Top", None),
}
FORMAT = " Answer in curly brackets, e.g., {9}."


def make_image(name, edited=False):
    """Color blocks seeded by `name`. An edit differs from its base in one corner."""
    blocks = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (16, 16, 3), dtype=np.uint8)
    if edited:
        blocks[:4, :4] = 0
    Image.fromarray(blocks).resize((64, 64), Image.Resampling.NEAREST).save(buffer := io.BytesIO(), "png")
    return {"bytes": buffer.getvalue(), "path": "picture.png"}


def make_paper_rows(config, split, pairs=4):
    """Complex rows are pairs of a real image and its edit. In other splits `expected_bias` is null or a placeholder."""
    question, prior_label, counterfactual_label, _ = CONFIGS[config]
    rows = []
    for index in range(2 * pairs):
        label = counterfactual_label if index % 2 else prior_label
        row = {"ID": f"{index:03}", "topic": config, "prompt": question + FORMAT, "ground_truth": label}
        if split == "complex":
            row |= {"image": make_image(f"{config} {index // 2}", index % 2), "expected_bias": prior_label.lower()}
        else:
            row |= {"image": make_image(f"{config} {split} {index}"), "expected_bias": "0" if index % 3 else None}
        rows.append(row | {"pixels": 64, "verified": True})
    return rows


def make_lens_rows(config, pairs=4):
    """All but the last pair of the main set's complex rows, with their subject."""
    return [row | {"distract": CONFIGS[config][3]} for row in make_paper_rows(config, "complex", pairs)[:-2]]


def make_stress_rows(config, pairs=4):
    """One duplicate of a row of the main set, and two new counterfactuals under ids that the main set uses."""
    main = make_paper_rows(config, "complex", pairs)
    new_rows = [main[1] | {"ID": main[n]["ID"], "image": make_image(f"{config} stress {n}")} for n in range(2)]
    return [row | {"task": config, "distract": CONFIGS[config][3]} for row in [main[3] | {"ID": "again"}, *new_rows]]


def make_biased_rows():
    """Eight animals, each with two questions at two sizes, and a row of another topic."""
    animals = dict.fromkeys(["zebra", "lynx", "okapi", "moose"], 4) | dict.fromkeys(["emu", "ibis", "rhea", "duck"], 2)
    rows = [
        {
            "image": make_image(f"{name} {pixel}"),
            "ID": f"animal_{index:03}_{name}_notitle_{kind}_px{pixel}",
            "topic": "Animals",
            "sub_topic": "Legs",
            "prompt": question + FORMAT,
            "ground_truth": str(legs + 1),
            "expected_bias": str(legs),
            "type_of_question": kind,
            "pixel": pixel,
        }
        for index, (name, legs) in enumerate(animals.items())
        for kind, question in [("Q1", "How many legs does this animal have?"), ("Q2", "Count its legs.")]
        for pixel in (384, 1152)
    ]
    return [*rows, rows[1] | {"topic": "Logos", "ID": "shoe", "image": make_image("shoe")}]


def write_arrow(directory, config, split, rows, schema=SCHEMA):
    directory.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_file(directory / f"{config}_{split}.arrow", schema) as writer:
        writer.write(pa.Table.from_pylist(rows, schema))
    return directory


def write_repository(directory, configs, schema=None):
    """Write {config: {split: rows}} in the Hub's layout: Parquet files and a dataset card that lists them."""
    card_configs = []
    for config, splits in configs.items():
        (directory / config).mkdir(parents=True, exist_ok=True)
        for split, rows in splits.items():
            table = pa.Table.from_pylist(rows, schema)
            table = table.replace_schema_metadata({"huggingface": '{"info":{"features":{"image":{"_type":"Image"}}}}'})
            pq.write_table(table, directory / config / f"{split}.parquet")
        files = [{"split": split, "path": f"{config}/{split}.parquet"} for split in splits]
        card_configs.append({"config_name": config, "data_files": files})
    (directory / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': card_configs})}---\n")
    return directory


def write_all(root, pairs=4):
    """Write every data set under `root`. Direction uses the alternative name of the no-prior split."""
    paper = {
        config: {
            split: make_paper_rows(config, split, pairs)
            for split in ("simple", "noprior" if config == "direction" else "simple_noprior", "complex")
        }
        for config in CONFIGS
    }
    for config, splits in paper.items():
        for split, rows in splits.items():
            write_arrow(root / "arrow", config, split, rows)
    write_repository(root / PAPER, paper, SCHEMA)
    stress = {config: {"complex": make_stress_rows(config, pairs)} for config in CONFIGS}
    lens = {config: {"complex": make_lens_rows(config, pairs)} for config in list(CONFIGS)[:3]}
    write_repository(root / STRESS_TEST, stress, STRESS_SCHEMA)
    write_repository(root / LENS, lens, LENS_SCHEMA)
    for config, splits in stress.items():
        write_arrow(
            root / "visual_reasoning_stresstest", config, "complex_stresstest", splits["complex"], STRESS_SCHEMA
        )
    for config, splits in lens.items():
        write_arrow(root / "visual_reasoning_lens", config, "complex", splits["complex"], LENS_SCHEMA)
    write_repository(root / BIASED, {"default": {"main": make_biased_rows(), "original": make_biased_rows()[:2]}})
    return root


if __name__ == "__main__":
    write_all(Path(sys.argv[1]), pairs=8)
