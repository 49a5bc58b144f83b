import math

import pytest
import transformers
from helpers import SMOL
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

import vicl
from vicl.core.records import Request
from vicl.engines.labels import LabelReader
from vicl.icl.scoring import choose_label, read_choice


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("{2}, no, {3}", "3"),
        ("{12}", "12"),
        ("3", None),
        ("usually 4, here { 5 }", "5"),
        ("{Pink}\n", "pink"),
        ("{{3}}", "3"),
        (r"\boxed{4}", "4"),
        ("{\n4\n}", "4"),
        ("{2} or {3", "2"),
        ("{}", None),
        ("", None),
        ("<think>{2}?</think>{3}", "3"),
        ("maybe {2}</think>Three.", None),
        ("<think>maybe {2}", None),
        ("<|channel>thought\n{2}<channel|>{5}", "5"),
    ],
)
def test_extract_answer_returns_last_bracketed_value(reply, answer):
    assert vicl.extract_answer(reply) == answer


@pytest.mark.parametrize(
    ("reply", "labels", "choice"),
    [
        ("I count three of them.", "2,3,4,5", "3"),
        ("Usually 4, here {five}", "4,5", "5"),
        ("Usually 4, but here {6}", "4,5", "6"),
        ("{4.0}", "4,5", "4"),
        ("Birds usually have 2 legs, but this one has 3.", "2,3", "3"),
        ("1. The outer one. 2. The inner one. Total: **2**", "1,2,3,4,5", "2"),
        ("They are screws, not nails.", "screws,nails", "screws"),
        ("B. It is a dog.", "a,b,c,d", "b"),
        ("I can't give a definite answer.", "a,b,c,d", None),
        ("There is no way to tell.", "yes,no", None),
        ("答案是红色。", "红色,蓝色", "红色"),
        ("[THINK]maybe {3}[/THINK]It has 2.", "2,3", "2"),
        ("<thinking>maybe {3}</thinking>It has 2.", "2,3", "2"),
        ("Red.", "red,dark red,1", "red"),
        ("dark red", "red,dark red,1", "dark red"),
        ("red or 1", "red,dark red,1", None),
        ("bored", "red,dark red,1", None),
        ("12", "red,dark red,1", None),
        ("red? {1}", "red,dark red,1", "1"),
        ("{**Red**}", "red,pink", "red"),
        ('{"pink"}', "red,pink", "pink"),
        (r"$\boxed{\text{pink}}$", "red,pink", "pink"),
        ("Pink. {...}", "red,pink", "pink"),
        ("{red, pink}", "red,pink", None),
    ],
)
def test_choose_label_parses_brackets_and_prose(reply, labels, choice):
    assert choose_label(reply, None, labels.split(",")) == choice


def test_read_choice_falls_back_only_when_response_has_no_label():
    labels = ["car", "elephant"]
    assert read_choice("Elephant.", [0.99, 0.01], labels, "{car}") == ("elephant", "prose")
    assert read_choice("Hm.", [0.99, 0.01], labels) == ("car", "probabilities")
    assert read_choice("Hm.", None, labels, "{Elephant}") == ("elephant", "follow-up")
    assert read_choice("Hm.", None, labels, "Who knows?") == (None, "unreadable")


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


def simulate_response(tokenizer, labels, distribution, generated_text=" Hm.", spellings=()):
    """Score `generated_text` for a model whose output distribution is `distribution`, {text: probability}."""
    reader = LabelReader(tokenizer, ("<think>", "</think>"), False, True)
    scoring_plan = reader.read(tokenizer.encode(generated_text), Request((), (), labels, spellings=spellings))
    texts = {tuple(tokenizer.encode(text) if isinstance(text, str) else text): p for text, p in distribution.items()}

    def sum_probability(prefix):
        return sum(p for tokens, p in texts.items() if tokens[: len(prefix)] == prefix)

    log_probabilities = {
        prefix: {
            token: math.log(sum_probability((*prefix, token)) / (sum_probability(prefix) or 1) + 1e-30)
            for token in required_tokens
        }
        for prefix, required_tokens in scoring_plan.list_required_tokens().items()
    }
    return scoring_plan.build_response(log_probabilities, False, 0, 0)


def get_probabilities(*arguments):
    return simulate_response(*arguments).probabilities


def test_label_reader_distinguishes_labels_with_same_first_token(tokenizer):
    distribution = {" {1}": 0.05, " {1}.": 0.05, " {10}": 0.2, " {16}": 0.3, " {17}": 0.2, " {2}": 0.2}
    assert get_probabilities(tokenizer, ("1", "2", "10", "16"), distribution) == pytest.approx(
        [1 / 8, 2 / 8, 2 / 8, 3 / 8]
    )


def test_label_reader_counts_capitalized_and_unbracketed_labels(tokenizer):
    distribution = {" {Octagon}": 0.2, " Octagon.": 0.2, " {octagon}": 0.2, " {circle}": 0.2, " {square}": 0.2}
    response = simulate_response(tokenizer, ("octagon", "circle"), distribution)
    assert [*response.probabilities, response.label_mass] == pytest.approx([0.75, 0.25, 0.8])


def test_label_reader_ignores_prefix_shared_by_two_labels(tokenizer):
    noncanonical_tokens = tuple(tokenizer.encode(" {f") + tokenizer.encode("lamingo}"))
    assert tokenizer.encode(" {frog}")[:2] == list(noncanonical_tokens[:2])
    distribution = {noncanonical_tokens: 0.6, " {flamingo}": 0.3, " {frog}": 0.1}
    assert get_probabilities(tokenizer, ("frog", "flamingo"), distribution) == pytest.approx([0.25, 0.75])


def test_label_reader_gives_single_label_probability_one(tokenizer):
    assert get_probabilities(tokenizer, ("red",), {" {red}": 0.5}) == (1.0,)


def test_label_reader_scores_at_position_of_label_in_prose(tokenizer):
    distribution = {" It is an Elephant.": 0.6, " It is an ant.": 0.2, " {...}": 0.19, " {car}": 0.01}
    response = simulate_response(tokenizer, ("car", "elephant"), distribution, " It is an Elephant.")
    assert [*response.probabilities, response.label_mass] == pytest.approx([0, 1, 0.75])


@pytest.fixture(scope="module")
def merging():
    """A tokenizer that, like Qwen's, merges a bracket with the next letter, unless punctuation precedes it."""
    splits = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+")
    merges = [("{", "o"), ("c", "t"), ("o", "ct"), ("*", "*")]
    vocabulary = [*pre_tokenizers.ByteLevel.alphabet(), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: token_id for token_id, piece in enumerate(vocabulary)}, merges))
    steps = [pre_tokenizers.Split(splits, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert tokenizer.tokenize("{oct") == ["{o", "ct"] and tokenizer.tokenize("**{oct") == ["**", "{", "oct"]
    return tokenizer


@pytest.mark.parametrize(
    ("said", "other"), [("**{octagon}**", "**{3}**"), ("{octagon}", "{3}"), ("{ octagon }", "{ 3 }")]
)
def test_label_reader_handles_context_dependent_tokenization(merging, said, other):
    for generated_text in (said, other):
        response = simulate_response(merging, ("octagon", "3", "oval"), {said: 0.8, other: 0.2}, generated_text)
        assert [*response.probabilities, response.label_mass] == pytest.approx([0.8, 0.2, 0, 1])


def test_label_reader_counts_user_provided_spelling(tokenizer):
    distribution, labels = (
        {" {Dark Green}": 0.5, " {dark RED}": 0.3, " {dark blue}": 0.2},
        ("dark green", "dark red", "dark blue"),
    )
    response = simulate_response(tokenizer, labels, distribution, " {Dark Green}", spellings=("dark RED",))
    assert response.probabilities == pytest.approx([0.5, 0.3, 0.2])
