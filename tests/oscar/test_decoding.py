"""Cached, batched decoding against plain loops that encode everything again, on transformers' BERT."""

import math

import pytest
import torch

import vitfast
from tests.support.oscar import SPECIAL_IDS, VOCABULARY, caption_batch, on_transformers, tiny_model, to_device
from tests.support.twins import assert_close
from vitfast.oscar import BertForImageCaptioning, BertTokenizer
from vitfast.oscar._decoding.machine import MachineBuilder, choose_constraints
from vitfast.oscar._decoding.search import _filtered

LENGTH, PAD, BOS, EOS, MASK = 7, 0, 1, 2, 3


@pytest.fixture
def model():
    model = tiny_model(BertForImageCaptioning)
    with torch.no_grad():
        model.cls.predictions.bias[EOS] += 1.5  # so that captions end at various steps
    return model


@pytest.fixture
def batch():
    return caption_batch(LENGTH)


def generate(model, batch, **options):
    fixed = {"is_decode": True, "max_length": LENGTH, "add_od_labels": True, "od_labels_start_posid": 12}
    return model(**batch, **SPECIAL_IDS | fixed | options)


def slow_steps(model, batch, penalty=1.0):
    """For each image, a function from a prefix to the next token's log-probabilities."""
    encoder = on_transformers(model.bert)

    def step_of(ids, types, mask, regions):
        def step(prefix):
            kept = [*range(len(prefix) + 1), *range(LENGTH, len(mask))]
            text = torch.tensor([[*prefix, MASK, *ids[LENGTH:]]])
            positions = torch.tensor([[*range(len(prefix) + 1), 12, 13, 14]])
            inputs = text, types[None, kept[:-4]], mask[kept][None, :, kept], regions[None], positions
            logits = model.cls(encoder(*inputs)[0][0, len(prefix)])
            factors = [penalty ** (1 if x < 0 else -1) if i in prefix else 1 for i, x in enumerate(logits)]
            return (logits * torch.tensor(factors)).log_softmax(0)

        return step

    return [step_of(*image) for image in zip(*batch.values(), strict=True)]


def padded(ids, filler=PAD):
    return [*ids, *[filler] * (LENGTH - len(ids))]


def slow_greedy(step):
    ids, terms = [BOS], []
    while len(ids) < LENGTH and ids[-1] != EOS:
        term, token = step(ids).max(0)
        ids, terms = [*ids, int(token)], [*terms, term]
    return padded([*ids[:-1], EOS]), torch.stack(terms).mean()


def slow_beams(step, beams, keep, power, stops):
    live, closed = [(0.0, [BOS])], []
    for length in range(1, LENGTH):
        candidates = [(s + p, ids, token) for s, ids in live for token, p in enumerate(step(ids).tolist())]
        candidates, live = sorted(candidates, reverse=True)[: 2 * beams], []
        if len(closed) == keep and closed[-1][0] >= candidates[0][0] / (LENGTH - 1) ** power:
            break
        for total, ids, token in candidates:
            if token in stops or length == LENGTH - 1:
                closed = sorted([*closed, (total / length**power, padded([*ids, EOS]))], reverse=True)[:keep]
            elif len(live := [*live, (total, [*ids, token])]) == beams:
                break
    return closed


def slow_constrained(step, beams, fsm, count):
    states = {0: [(0.0, [BOS])]}
    for _ in range(LENGTH - 1):
        offers = {}
        for state, hypotheses in states.items():
            for total, ids in hypotheses:
                scores = {EOS: 0.0} if ids[-1] == EOS else dict(enumerate(step(ids).tolist()))
                for target, token in fsm[state].nonzero().tolist():
                    if token in scores:
                        offers.setdefault(target, []).append((total + scores[token], [*ids, token]))
        states = {state: sorted(found, reverse=True)[:beams] for state, found in offers.items()}
    best = [found[0] for s, found in states.items() if s < 2**count and s.bit_count() >= min(count, 2)]
    return max((total / (LENGTH - ids.count(EOS)), padded(ids[1:], EOS)) for total, ids in best)


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_and_its_gradients(model, batch, penalty):
    ids, scores = generate(model, batch, repetition_penalty=penalty)
    expected_ids, expected = zip(*map(slow_greedy, slow_steps(model, batch, penalty)), strict=True)
    assert ids[:, 0].tolist() == list(expected_ids)
    assert_close(scores[:, 0], torch.stack(expected))
    params = list(model.parameters())
    gradients = (
        torch.autograd.grad(x, params, materialize_grads=True) for x in (scores.sum(), sum(expected))
    )
    for pair in zip(*gradients, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("beams", "keep", "power", "penalty", "stops"),
    [(3, 1, 1.0, 1.0, [EOS]), (4, 3, 0.5, 1.5, [EOS]), (2, 2, 2.0, 1.0, [EOS, 9])],
)
def test_beam_search(model, batch, beams, keep, power, penalty, stops):
    options = {"length_penalty": power, "repetition_penalty": penalty, "eos_token_ids": stops}
    ids, scores = generate(model, batch, num_beams=beams, num_keep_best=keep, **options)
    expected = [slow_beams(step, beams, keep, power, stops) for step in slow_steps(model, batch, penalty)]
    assert ids.tolist() == [[ids for _, ids in image] for image in expected]
    assert_close(scores, torch.tensor([[score for score, _ in image] for image in expected]))


def test_beam_search_on_each_back_end(model, main_target):
    batch = {name: value[:1] for name, value in caption_batch(4).items()}
    with vitfast.backend("reference"):
        expected = generate(model, batch, num_beams=2, max_length=4)
    device = main_target.device
    found = generate(model.to(device), to_device(batch, device), num_beams=2, max_length=4)
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.fixture
def build_machines(tmp_path):
    words = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *(f"w{i}" for i in range(5, VOCABULARY))]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    return MachineBuilder(BertTokenizer(tmp_path / "vocab.txt"), VOCABULARY, forms={"w5": ["w5", "w6"]})


def test_constrained_search_of_a_batch(model, batch, build_machines):
    machines = build_machines([["w5", "w7 w8", "w9"], [], ["w10 w11"]])
    ids, scores = generate(model, batch, num_beams=2, use_cbs=True, **machines)
    images = zip(slow_steps(model, batch), machines["fsm"], machines["num_constraints"].tolist(), strict=True)
    expected_scores, expected = zip(
        *(slow_constrained(step, 2, *rest) for step, *rest in images), strict=True
    )
    assert ids[:, 0].tolist() == list(expected)
    assert_close(scores[:, 0], torch.tensor(expected_scores))
    assert " 10, 11," in f" {str(expected[2])[1:]}"


def test_constraints_that_cannot_all_fit_give_as_many_as_do(model, batch, build_machines):
    machines = build_machines([["w7 w8 w9 w10", "w11 w12 w13 w14"]] * 3)
    ids, scores = generate(model, batch, num_beams=2, use_cbs=True, **machines)
    assert scores.isfinite().all()
    assert all({7, 8, 9, 10} <= set(row) or {11, 12, 13, 14} <= set(row) for row in ids[:, 0].tolist())


def test_choosing_constraints():
    detections = [("Man", 0.99), ("dog", 0.5), ("Band-aid", 0.9), ("dog", 0.8), ("cat", 0.4), ("bus", 0.0)]
    assert choose_constraints(detections) == ["bandaid", "dog"]


def test_samples_follow_the_filtered_distribution(model, batch):
    with torch.no_grad():
        options = {"do_sample": True, "temperature": 2.0, "top_k": 4, "num_return_sequences": 400}
        ids, scores = generate(model, batch, **options)
        for image, step in enumerate(slow_steps(model, batch)):
            best = (step([BOS]) / 2).topk(4)
            drawn = ids[400 * image : 400 * (image + 1), 0, 1]
            shares = drawn.bincount(minlength=VOCABULARY)[best.indices] / 400
            assert shares.sum() == pytest.approx(1)
            assert_close(shares, best.values.softmax(0), tolerance=0.08)
    assert scores.shape == (1200, 1)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_samples_score_is_that_of_its_own_tokens(model, batch, beams):
    ids, scores = generate(model, batch, do_sample=True, num_beams=beams, num_return_sequences=4)
    steps, checked = slow_steps(model, batch), 0
    for row, (tokens, score) in enumerate(zip(ids[:, 0].tolist(), scores[:, 0].tolist(), strict=True)):
        if (end := tokens.index(EOS)) < LENGTH - 1:  # a last token was overwritten
            terms = [steps[row // 4](tokens[:i])[tokens[i]].item() for i in range(1, end + 1)]
            assert score == pytest.approx(sum(terms) / end, abs=1e-4)
            checked += 1
    assert checked > 2


def test_filters_keep_ties_and_the_token_that_crosses_p():
    logits = torch.tensor([[[0.1, 0.4, 0.2, 0.2, 0.1]]]).log()
    assert (_filtered(logits, 2, 1.0, 1) > -math.inf).flatten().tolist() == [False, True, True, True, False]
    assert [(_filtered(logits, 0, p, 1) > -math.inf).sum() for p in (0.0, 0.5, 0.7)] == [1, 2, 3]


def test_a_mask_that_the_cache_cannot_serve_is_decoded_without_it(model, batch):
    batch["attention_mask"][:, -4, :LENGTH] = 1
    with pytest.warns(vitfast.FallbackWarning, match="without a cache"):
        ids, scores = generate(model, batch, num_beams=2)
    expected = [slow_beams(step, 2, 1, 1.0, [EOS])[0] for step in slow_steps(model, batch)]
    assert ids[:, 0].tolist() == [ids for _, ids in expected]
    assert_close(scores[:, 0], torch.tensor([score for score, _ in expected]))


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3, "repetition_penalty": 2}, {"do_sample": True, "top_p": 0.5}]
)
def test_decoding_needs_no_value_on_the_host(model, batch, options):
    ids, _ = generate(model.to("meta"), to_device(batch, "meta"), **options)
    assert ids.shape == (3, 1, LENGTH)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 0}, "num_beams"),
        ({"num_keep_best": 2}, "num_keep_best"),
        ({"add_od_labels": False}, "only with add_od_labels"),
        ({"use_cbs": True}, "fsm"),
        ({"mask_token_id": 103}, "in the vocabulary"),
        ({"od_labels_start_posid": 600}, "positions"),
    ],
)
def test_bad_options_are_named(model, batch, options, message):
    with pytest.raises(ValueError, match=message):
        generate(model, batch, **options)
