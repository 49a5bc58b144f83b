"""Which rows of the `paper` sweep each figure and table selects."""

import itertools
from pathlib import Path

import pytest
from paper_rows import simulate_paper_run

from vicl.paper import attention, masking, published, scaling, thinking
from vicl.report.page import SECTIONS, list_exhibits
from vicl.run.sweep import expand_sweep

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
EXHIBITS = {exhibit.name: exhibit for section in SECTIONS for exhibit in list_exhibits(section)}
NEEDING = [name for name, exhibit in EXHIBITS.items() if exhibit.needs]
EXAMPLES = {"fig01_overview", "fig14_masking_examples"}  # these select individual queries
SHARE_PROBES = {"fig06_attention_and_masking", "table13b_masking"}  # a mask's support is read from its probes


@pytest.fixture(scope="module")
def run():
    return simulate_paper_run()


def list_declared_parts(needs):
    """(model, data, kind, greedy, setting, task, shots) for each configuration of the declared runs."""
    configurations = set()
    for runs in needs:
        kinds = runs.conditions if runs.experiment == "evaluate" else [runs.experiment]
        greedy = runs.greedy or runs.experiment != "evaluate"
        configurations |= set(
            itertools.product(runs.models, [runs.data], kinds, [greedy], runs.settings, runs.tasks, runs.shots)
        )
    return configurations


def list_selected_parts(table):
    """The tuples of `list_declared_parts` for a table of results, probes or summary rows."""
    kinds = (
        table["condition"].str.replace(r"^(un)?mask.*", "masking", regex=True) if "condition" in table else "attention"
    )
    table = table.assign(
        kind=kinds, greedy=table["decoding"].str.startswith("greedy"), task=table["task"].str.split(", ")
    )
    table = table[table["setting"] != "overall"].explode("task")
    return set(
        table[["model", "data", "kind", "greedy", "setting", "task", "shots"]].itertuples(index=False, name=None)
    )


def convert_to_probe_parts(configurations):
    return {
        (*configuration[:2], "attention", *configuration[3:])
        for configuration in configurations
        if configuration[2] == "masking"
    }


def test_paper_sweep_matches_runs_declared_by_exhibits(run):
    declared = list_declared_parts(runs for exhibit in EXHIBITS.values() for runs in exhibit.needs)
    masked_models = set(run.results.loc[run.results["mask"].notna(), "model"])
    responses = run.results[(run.results["condition"] != "unmasked") | run.results["model"].isin(masked_models)]
    assert list_selected_parts(responses) | list_selected_parts(run.probes) == declared | convert_to_probe_parts(
        declared
    )


@pytest.mark.parametrize("name", [name for name in NEEDING if name != "beside_the_paper"])
def test_exhibit_selects_exactly_its_declared_rows(run, name):
    exhibit = EXHIBITS[name]
    selected, declared = (
        set().union(*(list_selected_parts(select(run)) for select in exhibit.selects)),
        list_declared_parts(exhibit.needs),
    )
    if name == "cue_coverage":
        declared = {
            configuration for configuration in declared if configuration[2] == "attention"
        } | convert_to_probe_parts(declared)
    elif name in SHARE_PROBES | EXAMPLES:
        declared |= convert_to_probe_parts(declared)
    assert selected and (selected <= declared if name in EXAMPLES else selected == declared)


def test_figures_3_10_and_12_have_one_curve_for_each_model(run):
    for exhibit, models, panels in [(scaling.figure_3, 5, 3), (scaling.figure_10, 10, 4), (thinking.figure_12, 8, 3)]:
        figure, _, numbers = exhibit.make(run).made
        assert sum(len(axes.containers) for axes in figure.axes) == models * panels
        assert set(numbers["data"]) == {"paper"} and len(numbers) == models * panels * 7


def test_figure_3_has_one_curve_per_model_on_partial_sweep(run):
    table = scaling.figure_3.make(run.filter_rows("model.str.contains('Qwen3-VL-(?:8|32)B-Instruct')")).made.numbers
    assert table.groupby(["model", "setting", "shots"]).size().tolist() == [1] * 2 * 3 * 7


def test_attention_exhibits_show_equal_shifts_as_equal(run):
    table = attention.table_13a.make(run).made.numbers.query("cue == 'prior'")
    assert set(table["task"]) == {"counting", "color", "all"} and list(table["change"]) == pytest.approx([-0.002] * 12)
    bars = [bar for bars in masking.figure_6.make(run).made.figure.axes[0].containers[::2] for bar in bars]
    assert [bar.get_height() for bar in bars[::3]] == pytest.approx([-2] * 4)
    assert set(attention.other_tasks.make(run).made.numbers["task"]) == {"shape", "direction", "spatial", "all"}


def test_every_published_value_matches_result_rows(run):
    numbers = published.beside_the_paper.make(run).made.numbers
    sampled = numbers[numbers["table"].str.startswith("13") | ~numbers["decoding"].str.startswith("greedy")]
    assert sampled["table"].value_counts().to_dict() == {"1": 10, "7": 300, "13a": 12, "13b": 40}
    greedy = numbers.drop(sampled.index).query("table == '1'")
    assert len(greedy) == 10
    assert list(greedy["ours_bracketed"] * (1 - greedy["ours_no_answer"] / 100)) == pytest.approx(list(greedy["ours"]))


def test_exhibit_suggested_commands_are_valid():
    for runs in (runs for name in NEEDING for runs in EXHIBITS[name].needs):
        arguments = runs.command.removesuffix(" --greedy").split()[2:]
        options = {name.removeprefix("--"): value for name, value in zip(arguments[::2], arguments[1::2], strict=True)}
        assert expand_sweep({}, {"models": [options.pop("model")], **options})[1]


def test_docs_list_every_exhibit():
    docs_text = (ROOT / "docs" / "figures.md").read_text()
    assert [name for name in EXHIBITS if f"`{name}`" not in docs_text] == []
