import pytest
from helpers import read_rows, save_noise_image, write_rows

from vicl.core.errors import ViclError
from vicl.data.sources import load_data
from vicl.icl.contexts import sample_contexts
from vicl.icl.data_validation import check_data


def test_check_data_returns_counts_and_no_problems_for_valid_data(birds):
    counts, problems = check_data(birds, shots=12)
    assert problems == [] and counts.to_numpy().tolist() == [["custom", "complex", 24, 2, 12, 12, 12, 12, 12, 12]]
    assert len(sample_contexts(load_data(birds), 12)[0]) == 12
    assert check_data(load_data(birds), shots=12)[0].equals(counts)


def test_check_data_reports_all_problems_in_row_order(birds):
    (birds / "03.png").unlink()
    (birds / "05.png").write_text("not a picture")
    save_noise_image(birds / "copy.png", 0)
    save_noise_image(birds / "odd.png", 99)
    csv_lines = [
        "00.png,Legs, in all?,2,2,bird 0",
        "odd.png,How many legs?,33,2,odd",
        "copy.png,How many legs?,3,2,bird 0",
        "02.png,How many legs?,2,2,bird 1",
        "04.png,How many legs?,,2,bird 2",
    ]
    with (birds / "metadata.csv").open("a") as file:
        file.write("\n".join(csv_lines))
    expected = {
        5: "does not exist",
        7: "Cannot read the image",
        26: "more cells than the header",
        27: "The label '33' of custom (complex) is too rare for 6 shots",
        28: "its label is '3' here and '2' there",
        29: "same picture and question as row 4.",
        30: "The label is empty",
    }
    for tasks in (None, "custom"):
        counts, problems = check_data(birds, 6, tasks)
        assert [problem.row for problem in problems] == list(expected) and counts["rows"].tolist() == [25]
        assert all(expected[problem.row] in problem.message for problem in problems)


@pytest.mark.parametrize(("shots", "rows"), [(13, [None]), (14, [2, 3])])
def test_check_data_reports_shots_above_limit(birds, shots, rows):
    _, problems = check_data(birds, shots)
    assert [problem.row for problem in problems] == rows
    assert all("at most 12 shots" in problem.message for problem in problems)


def test_check_data_reports_task_without_queries(birds):
    rows = read_rows(birds)
    write_rows(birds, [row | {"task": "a", "role": "demo"} for row in rows[:4]] + rows[4:])
    counts, problems = check_data(birds, 0)
    assert counts[["task", "queries", "max_shots"]].to_numpy().tolist() == [["a", 0, 4], ["custom", 10, 10]]
    assert [str(problem) for problem in problems] == ["a (complex) has no queries. Give some rows the role 'query'."]
    assert check_data(birds, 0, tasks="custom")[1] == []


def test_check_data_handles_metadata_without_valid_rows(tmp_path):
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "\\u001b[2J.png", "question": "?", "label": 1}\n[]\n{oops')
    counts, problems = check_data(tmp_path, 4)
    assert counts.empty and [problem.row for problem in problems] == [1, 2, 3]
    assert "\x1b" not in str(problems[0])
    with pytest.raises(ViclError, match="cannot be -1"):
        check_data(tmp_path, -1)
