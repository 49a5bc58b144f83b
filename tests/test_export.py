import datasets
import pandas as pd
import pytest
from helpers import save_noise_image
from PIL import Image

from vicl.core.errors import ViclError
from vicl.data.export import export_data
from vicl.data.images import make_image_ref
from vicl.data.sources import load_data


def normalize_table(table):
    return table.assign(image=[make_image_ref(path).digest for path in table["image"]])


@pytest.fixture
def awkward(tmp_path):
    names = ["test/a.png", "train-1.jpg", "my val 2.ppm", "Émeu.PNG", "dev/a.png"]
    paths = [save_noise_image(tmp_path / "in" / name, seed) for seed, name in enumerate(names)]
    columns = {
        "image": [*paths, paths[0]],
        "question": ['=SUM(A1), "so"\nto speak\u2028?'] * 5 + ["Another?"],
        "label": ["4", "007", "NA", "true", "=1+1", "4"],
        "task": "../test",
        "caption": [None] * 5 + ["<b>猫</b>"],
    }
    return load_data(pd.DataFrame(columns))


def test_export_data_round_trips_through_load_data(awkward, birds, tmp_path):
    for index, table in enumerate([awkward, load_data(birds)]):
        assert normalize_table(load_data(export_data(table, tmp_path / f"out{index}"))).equals(normalize_table(table))
    assert len(list((tmp_path / "out0" / "images").iterdir())) == 5


@pytest.mark.parametrize("name", ["out", "test"])
def test_export_loads_in_datasets_as_one_split_with_string_columns(awkward, tmp_path, monkeypatch, name):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    directory, cache = str(export_data(awkward, tmp_path / name)), str(tmp_path / "cache")
    for arguments in ({"path": directory}, {"path": "imagefolder", "data_dir": directory}):
        dataset = datasets.load_dataset(**arguments, cache_dir=cache)
        assert list(dataset) == ["train"]
        for column in ("id", "label", "question", "role"):
            assert list(dataset["train"][column]) == list(awkward[column])
        assert dataset["train"][0]["image"].tobytes() == Image.open(awkward["image"][0]).tobytes()


def test_export_data_does_not_overwrite_files(birds):
    table, original_files = load_data(birds), {path: path.read_bytes() for path in birds.iterdir()}
    for target, reason in [(birds, "is not empty"), (birds / "00.png", "Cannot write")]:
        with pytest.raises(ViclError, match=reason):
            export_data(table, target)
    assert {path: path.read_bytes() for path in birds.iterdir()} == original_files
