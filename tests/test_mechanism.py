import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from helpers import SMOL, collect_responses, read_rows, save_noise_image, write_rows
from matplotlib.figure import Figure
from PIL import Image

import vicl
from vicl.core.records import Decoding, Probe, Request
from vicl.data.draw.signs import list_shape_drawings
from vicl.data.images import load_image_ref, make_image_ref
from vicl.engines import hf
from vicl.engines.model_runner import ModelRunner
from vicl.engines.models import resolve_model
from vicl.mechanism.attention_capture import Prober, probe_queries
from vicl.mechanism.attention_metrics import build_cue_mask, build_random_mask, compute_attention_per_token
from vicl.mechanism.corpus import build_default_corpus, read_corpus
from vicl.mechanism.cues import Decoded, count_before_knee, expand_cue_words, split_cues, split_words
from vicl.mechanism.latent_lens import OCCURRENCES, load_index
from vicl.mechanism.logit_lens import LogitLens, capture_hidden_states
from vicl.mechanism.overlays import draw_overlay

KINDS = ["smolvlm", "qwen2.5-vl", "qwen3-vl", "qwen3-vl-moe", "qwen3.5", "internvl3.5", "gemma-4-e4b", "gemma-4-31b"]
OLDER = ["llava", "qwen2-vl", "gemma-3"]


def load_prober(name):
    return Prober(hf.load(resolve_model(name, "hf", "float32")))


@pytest.fixture(scope="module")
def request_(tmp_path_factory):
    first, second = (
        make_image_ref(save_noise_image(tmp_path_factory.mktemp("pictures") / "a.png", seed)) for seed in (0, 1)
    )
    return Request(("Look.\n", first, "\nHow many?\n{2}\n\n"), (second, "\nHow many?"), ("2", "3"))


class Eager:
    """Unmodified transformers with eager attention: a prefill of all but the last token, and then single steps."""

    def __init__(self, prober, request):
        chat = prober.engine.chat
        self.network = transformers.AutoModelForImageTextToText.from_pretrained(chat.model.name, dtype=torch.float32)
        self.network.set_attn_implementation({"text_config": "eager"})
        inputs = dict(chat.build_inputs(request.parts, load_image_ref))
        self.length, image_positions = (
            inputs["input_ids"].shape[1],
            (inputs["input_ids"][0] == chat.config.image_token_id).nonzero()[:, 0],
        )
        self.query_image_positions = image_positions[len(image_positions) // 2 :]
        inputs |= {
            name: inputs[name][:, :-1]
            for name in ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")
            if name in inputs
        }
        self.cache = self.network(**inputs, use_cache=True, logits_to_keep=1).cache

    def decode_tokens(self, tokens, masked_indices):
        """Return the logits after `tokens`, and each attention layer's weights over the query image."""
        cache, shift = copy.deepcopy(self.cache), getattr(self.network.model, "rope_deltas", 0)
        for sequence_length, token in enumerate(tokens, self.length):
            allowed = torch.ones(1, sequence_length, dtype=torch.long).index_fill(
                1, self.query_image_positions[masked_indices], 0
            )
            step = {"input_ids": torch.tensor([[token]]), "position_ids": torch.tensor([[sequence_length - 1]]) + shift}
            output = self.network(**step, cache=cache, attention_mask=allowed, output_attentions=True)
        rows = [weights[0, :, -1].mean(0) for weights in output.attentions]
        return output.logits[0, -1], [
            torch.nn.functional.pad(row, (sequence_length - len(row), 0))[self.query_image_positions] for row in rows
        ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, *OLDER, SMOL])
@torch.inference_mode()
def test_captured_attention_and_masks_match_eager_attention(tiny, request_, kind):
    prober, decoding = load_prober(SMOL if kind == SMOL else tiny(kind)), Decoding(3)
    prefill, eager = prober.prefill_one(request_), Eager(prober, request_)
    keys_before = [
        layer.keys.clone() for layer in prefill.rows.cache.layers if getattr(layer, "keys", None) is not None
    ]
    masks = [[]] if kind == "qwen3.5" else [[], list(range(0, prefill.picture.shape[1], 2))]
    responses = prober.generate_masked_responses(prefill, [(0, mask) for mask in masks], decoding)

    for masked_indices, (response, scoring_plan) in zip(masks, responses, strict=True):
        _, expected = eager.decode_tokens((*prefill.last, *scoring_plan.before_answer), masked_indices)
        rows = [row for row in prober.capture_attention(prefill, [(0, masked_indices)], [scoring_plan])[0] if row]
        expected = expected if kind == "qwen3.5" else [expected[layer] for layer in prober.layers]
        np.testing.assert_allclose(rows, torch.stack(expected), atol=1e-5, rtol=1e-3)
        assert not np.array(rows)[:, masked_indices].any() and np.array(rows).any()
        logprobs = {
            start: eager.decode_tokens((*prefill.last, *start), masked_indices)[0].log_softmax(-1)
            for start in scoring_plan.list_required_tokens()
        }
        np.testing.assert_allclose(
            response.probabilities, scoring_plan.build_response(logprobs, False, 0, 0).probabilities, atol=1e-4
        )
        first_token = (
            eager.decode_tokens([*prefill.last], masked_indices)[0].argmax().item()
        )  # the first token is a masked step too
        assert response.text.startswith(
            prober.engine.chat.tokenizer.decode(first_token, skip_special_tokens=True).strip("\ufffd")
        )

    [reference] = collect_responses(prober.engine, [request_], decoding)
    assert responses[0][0].text == reference.text and responses[0][0].probabilities == pytest.approx(
        reference.probabilities, abs=1e-5
    )
    keys_after = [layer.keys for layer in prefill.rows.cache.layers if getattr(layer, "keys", None) is not None]
    assert all(map(torch.equal, keys_before, keys_after)) and keys_before and (prefill.rows.key_positions >= 0).all()
    if kind == "qwen3.5":
        with pytest.raises(vicl.ViclError, match="recurrent layers"):
            prober.generate_masked_responses(prefill, [(0, [0])], decoding)
    else:
        assert responses[1][0].probabilities != pytest.approx(reference.probabilities, abs=1e-6)


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3-vl", "gemma-3"])
def test_probe_queries_batched_matches_unbatched(tiny, request_, kind):
    prober, (first, second) = load_prober(tiny(kind)), request_.pictures
    queries = [("A:", second, "How many?"), ("A bird:", first, "How many legs has it?"), ("A:", first, "How many?")]
    requests, masks = [replace(request_, query=query) for query in queries], [[[0, 3]], [[1], []], [[2, 5]]]

    def run_probes(prefill, masks):
        empty_probes = [Probe(0, [], [], [], 0, [])] * len(masks)
        probe_results = probe_queries(prober, prefill, empty_probes, masks, Decoding(3))
        return [
            [prefill.states[2][row], probe.attention, [response.probabilities for response in responses]]
            for row, (probe, responses) in enumerate(probe_results)
        ]

    [batch] = prober.engine.map_batches(requests, lambda *arguments: run_probes(prober.prefill(*arguments), masks), 3)
    for row, request in enumerate(requests):
        for batched, unbatched in zip(
            batch[row], run_probes(prober.prefill_one(request), masks[row : row + 1])[0], strict=True
        ):
            np.testing.assert_allclose(batched, unbatched, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, SMOL])
def test_overlay_marks_image_patch_of_token(tiny, tmp_path, kind):
    embedding_cache = load_prober(SMOL if kind == SMOL else tiny(kind)).runner.encodings
    background = Image.new("RGB", (512, 512), (120, 130, 125))
    if kind == SMOL:  # a trained vision encoder stores global information in arbitrary tokens of a uniform image
        background = list_shape_drawings()[0].paint()
    background.save(tmp_path / "ground.png")
    base_embeddings = embedding_cache.get([make_image_ref(tmp_path / "ground.png")])[0, 0]
    side = math.isqrt(len(base_embeddings))
    for column, row in [(side - 2, 1)] if kind == SMOL else [(side - 2, 0), (0, side - 1)]:
        box, changed = [round(512 * edge / side) for edge in (column, row, column + 1, row + 1)], background.copy()
        changed.paste((255, 0, 40), box)
        changed.save(path := tmp_path / f"{column}.png")
        token = (embedding_cache.get([make_image_ref(path)])[0, 0] - base_embeddings).norm(dim=-1).argmax().item()

        draw_overlay(axes := Figure().subplots(), changed, len(base_embeddings), {"prior": [token]})
        x, y = axes.transData.transform(axes.patches[0].get_center())
        assert axes.images[0].get_cursor_data(type("Mouse", (), {"x": x, "y": y})).tolist() == [255, 0, 40]


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3-vl", "gemma-4-e4b", "gemma-4-31b"])
@torch.inference_mode()
def test_logit_lens_at_last_layer_matches_model_logits(tiny, request_, kind):
    prober = load_prober(tiny(kind))
    hf_model = transformers.AutoModelForImageTextToText.from_pretrained(tiny(kind))
    prober.runner.network.get_decoder().norm.weight.copy_(hf_model.get_decoder().norm.weight.uniform_(0.5, 8))
    inputs, prefill = prober.engine.chat.build_inputs(request_.parts, load_image_ref), prober.prefill_one(request_)
    expected = hf_model(**inputs).logits[0, prefill.rows.length + prefill.picture]
    torch.testing.assert_close(
        LogitLens(prober.runner).compute_logits(prefill.states[3]), expected, atol=2e-3, rtol=1e-3
    )


def test_logit_lens_matches_multi_token_cue_only_by_long_first_token():
    from vicl.engines.chat import ChatFormatter

    get_cue_words = LogitLens(
        type("ModelRunner", (), {"network": None, "chat": ChatFormatter(resolve_model(SMOL, "hf"))})
    ).match_words
    assert (
        "flaming" in get_cue_words("flamingo")
        and "cap" not in get_cue_words("capybara")
        and "tigers" in get_cue_words("Tiger")
    )


def test_count_before_knee_keeps_all_scores_without_knee():
    assert (
        count_before_knee([0.25] * 50)
        == count_before_knee(np.linspace(1, 0, 50))
        == count_before_knee(np.zeros(50))
        == 50
    )
    uniform_scores = Decoded(np.array([["sky"] * 49 + ["legs"]]), np.full((1, 50), 0.25, np.float32))
    assert split_cues(uniform_scores, expand_cue_words("dog"), expand_cue_words("leg")) == ([], [0])
    assert count_before_knee([9, 8.5, *np.linspace(1, 0.9, 48)]) == 2


@pytest.mark.parametrize(
    ("cue", "matches", "misses"),
    [
        ("leg", ["legs"], ["legal", "college"]),
        ("Legs", ["leg", "legs"], ["le"]),
        ("scarlet ibis", ["ibis", "ibises", "scarlet"], ["scar"]),
        ("wolves, puppy", ["wolf", "puppies"], ["wol"]),
        ("goose", ["geese"], ["go"]),
        ("bird of paradise", ["birds", "paradise"], ["of"]),
        ("car", ["cars"], ["card", "cares"]),
    ],
)
def test_cues_match_whole_words(cue, matches, misses):
    assert set(matches) <= expand_cue_words(cue) and not set(misses) & expand_cue_words(cue)


def test_attention_per_token_matches_equations_2_and_3():
    assert compute_attention_per_token([[0.02, 0.06, 0.12]], [[0, 1]]) == (pytest.approx(0.2), 1)
    assert compute_attention_per_token([[1, 3], [5, 5], [0, 0], [], [2, 2]], [[1], [0], [0], [0], []]) == (0.625, 2)
    assert compute_attention_per_token([[0.003] * 64] * 9, [[3, 4]] * 9) == (pytest.approx(1 / 64), 9)
    assert math.isnan(compute_attention_per_token([[1, 1]], [[]])[0])


def test_random_mask_has_prior_mask_size_and_excludes_cues():
    probe = Probe(10, [0, 1], [[0, 1], [1, 2]], [[2, 3], [4]], 0, [])
    masks = {tuple(build_random_mask(probe, str(seed))) for seed in range(60)}
    assert (build_cue_mask(probe, "prior"), build_cue_mask(probe, "grounding")) == ([0, 1, 2], [3, 4])
    assert {len(tokens) for tokens in masks} == {3} and set().union(*masks) == {5, 6, 7, 8, 9}
    assert build_random_mask(replace(probe, tokens=6), "0") == [5]


def test_load_index_caps_occurrences_skips_first_words_and_caches(tiny, monkeypatch):
    runner = load_prober(tiny()).runner
    sentences = [f"Options sign the traffic {'the ' * (n % 3)}shape" for n in range(OCCURRENCES + 5)]
    index = load_index(runner, sentences, [1])
    assert index.words.count("shape") == index.words.count("the") == OCCURRENCES and "options" not in index.words
    with capture_hidden_states(runner.network, [1]) as states:
        runner.prefill_prefix(runner.chat.tokenizer.encode("<bos>" + sentences[0]), [])
    assert (
        torch.cosine_similarity(index.states[1][index.words.index("shape")].float(), states[1][0, -1], dim=0) > 0.9999
    )
    monkeypatch.setattr(ModelRunner, "forward", lambda *_: pytest.fail("It was built again."))
    assert torch.equal(load_index(runner, sentences, [1]).states[1], index.states[1])


def test_cue_words_are_rare_in_default_corpus():
    words = [word for sentence in build_default_corpus() for word in split_words(sentence)]
    assert len(build_default_corpus()) >= 3000 and max(
        map(words.count, ["tiger", "leg", "capybara", "octagon", "red"])
    ) < 0.003 * len(words)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"caf\xe9 au lait", "not UTF-8"), (b"one\ntwo", "no sentence"), (b"a b c " * 200_000, "more than")],
)
def test_read_corpus_rejects_invalid_file(tmp_path, content, message):
    (tmp_path / "corpus.txt").write_bytes(content)
    with pytest.raises(vicl.ViclError, match=message):
        read_corpus(tmp_path / "corpus.txt")


@pytest.fixture
def study(tiny, birds, tmp_path, monkeypatch):
    """Return a function that runs a masking experiment. The corpus is small, so that a random model finds cues."""
    write_rows(birds, [row | {"prior_cues": "emu", "grounding_cues": "leg"} for row in read_rows(birds)])
    (corpus := tmp_path / "corpus.txt").write_text(
        "".join(f"We see {word}\n" for word in ["emu", "leg", *"bcdfghjklmnp"])
    )
    prefill, prefills = Prober.prefill, []
    monkeypatch.setattr(
        Prober, "prefill", lambda self, *arguments: prefills.extend(arguments[1]) or prefill(self, *arguments)
    )

    def run(**changes):
        prefills.clear()
        arguments = {
            "shots": 2,
            "contexts": 2,
            "queries": 4,
            "max_tokens": 2,
            "corpus": corpus,
            "out": tmp_path / "run",
        }
        return *vicl.probe(tiny(), birds, **{"experiment": "masking", **arguments, **changes}, progress=False), len(
            prefills
        )

    return run


def test_masking_shares_prefill_and_reuses_zero_shot_cue_sets(study, tiny, birds, tmp_path):
    results, probes, prefills = study()
    counts = results.groupby(["shots", results["condition"].str.partition(" ")[0]]).size()
    assert prefills == len(probes) == 12 and counts[2].to_dict() == {"mask-grounding": 8, "unmasked": 8}
    assert counts[0].to_dict() == dict.fromkeys(
        ["mask-prior", "mask-random-1", "mask-random-2", "mask-random-3", "unmasked"], 4
    )
    assert (
        all(len(set(map(tuple, masks))) == 1 for _, masks in probes.groupby("id")["mask_prior"])
        and probes["mask_prior"].any()
    )
    assert vicl.load_probes(tmp_path / "run").equals(probes)
    [row] = results.query("mask_seed == 2").head(1).itertuples()
    assert (row.condition, row.mask, row.lens) == ("mask-random-2 (latent, own corpus)", "random", "latent, own corpus")

    unmasked, reference = (
        results[results["condition"] == "unmasked"],
        vicl.evaluate(tiny(), birds, [0, 2], 2, queries=4, max_tokens=2),
    )
    assert list(unmasked["reply"]) == list(reference["reply"]) and list(unmasked["p_label"]) == pytest.approx(
        list(reference["p_label"]), abs=1e-5
    )
    recomputed_probes = study(refind=True)[1]
    assert list(recomputed_probes["mask_prior"][:4]) == list(probes["mask_prior"][:4]) and list(
        recomputed_probes["mask_prior"]
    ) != list(probes["mask_prior"])


def test_probe_computes_only_missing_rows(study, birds, monkeypatch):
    first, _, _ = study()
    assert study(mask_seeds=4)[2] == 4
    with monkeypatch.context() as patch:
        patch.setattr(hf, "load_network", lambda _: pytest.fail("It loaded the model."))
        assert study()[0].equals(first) and study(experiment="attention")[2] == 0
    write_rows(birds, [row | {"prior_cues": "leg", "grounding_cues": "emu"} for row in read_rows(birds)])
    assert study()[2] == 12


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("qwen3.5", {"experiment": "masking"}, "cannot be masked"),
        ("smolvlm", {"engine": "vllm"}, "'auto' or 'hf'"),
        ("smolvlm", {"lens": "tuned"}, "'latent' or 'logit'"),
        ("smolvlm", {"corpus": "nowhere.txt"}, "Cannot read the corpus"),
    ],
)
def test_probe_rejects_unsupported_options_with_reason(tiny, birds, kind, changes, message):
    write_rows(birds, [row | {"prior_cues": "emu"} for row in read_rows(birds)])
    with pytest.raises(vicl.ViclError, match=message):
        vicl.probe(tiny(kind), birds, shots=0, **changes)


def test_explain_matches_probe_and_excludes_example_from_context(study, tiny, birds, tmp_path):
    results, probes, _ = study(contexts=1)
    data, row = vicl.load_data(birds).set_index("id", drop=False), probes[probes["mask_prior"].map(len) > 0].iloc[0]
    explanation = vicl.explain(tiny(), data.loc[row["id"]], shots=2, corpus=tmp_path / "corpus.txt", max_tokens=2)
    assert sorted(set(explanation.words.query("cue == 'prior'")["token"])) == row["mask_prior"]
    example_results = results[(results["id"] == row["id"]) & results["condition"].str.match("unmasked|mask-prior")]
    assert list(explanation.probabilities.loc[row["label"]]) == pytest.approx(
        list(example_results["p_label"]), abs=1e-5
    )
    with pytest.raises(vicl.ViclError, match="0 to 10 shots"):
        vicl.explain(tiny(), data[data["role"] == "demo"].iloc[0], shots=12)
