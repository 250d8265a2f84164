import copy

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import vitfast
from tests.support.targets import DTYPES, NATIVE_DEVICES, Target
from vitfast import GradientMask, ops

SHAPES = [(5,), (), (0, 3), (32,), (33, 7), (2, 3, 4, 5, 2), (70_001,)]
INF, NAN = float("inf"), float("nan")


def gradients(target, shapes=SHAPES, dtype=torch.float32):
    return [target.randn(*shape, dtype=dtype, grad=False) for shape in shapes]


def half_pruned(target, shapes=SHAPES):
    mask = GradientMask(grads := gradients(target, shapes))
    mask.prune_(grads, 0.5)
    return mask


def flat(tensors):
    return torch.cat([tensor.flatten().cpu() for tensor in tensors])


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(*(x.flatten().contiguous().view(torch.uint8) for x in (actual, expected)))


def pruned_by_sorting(dense, grads, fraction):
    mask = flat(dense)
    sizes = flat([grad.double() for grad in grads]).abs().masked_fill(~mask, INF)
    mask[sizes.argsort(stable=True)[: round(fraction * len(mask))]] = False
    return mask


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_one_tensor_is_selected_not_multiplied(exact_target, dtype, shape):
    text, image = gradients(exact_target, [shape] * 2, dtype)
    mask = exact_target.randn(*shape) > 0
    expected = torch.where(mask, text, image)
    text, image = text.masked_fill(~mask, INF), image.masked_fill(mask, NAN)
    assert_same_bits(ops.masked_grad_merge(text, image, mask), expected)
    assert_same_bits(ops.masked_grad_merge(text, None, mask), expected.masked_fill(~mask, 0))
    assert_same_bits(ops.masked_grad_merge(None, image, mask), expected.masked_fill(mask, 0))


def test_one_tensor_with_any_strides_and_its_gradient(exact_target):
    text, image, weight = (exact_target.randn(*shape) for shape in [(9, 40), (9,), (40, 9)])
    mask = (exact_target.randn(361) > 0)[1:].view(40, 9)
    results = [
        ops.masked_grad_merge(text.t(), image.expand(40, 9), mask),
        torch.where(mask, text.t(), image),
    ]
    assert torch.equal(*results)
    torch.testing.assert_close(*(torch.autograd.grad(out, (text, image), weight) for out in results))


@pytest.mark.parametrize("dtype", DTYPES)
def test_merge_in_place(exact_target, dtype):
    mask = half_pruned(exact_target)
    texts, images = gradients(exact_target, dtype=dtype), gradients(exact_target, dtype=dtype)
    expected = list(map(torch.where, mask.to_dense(), texts, images))
    for text, image, is_set in zip(texts, images, mask.to_dense(), strict=True):
        text.masked_fill_(~is_set, NAN)
        image.masked_fill_(is_set, INF)
    originals, singly = list(texts), copy.deepcopy(texts)
    mask.merge_(texts, images)
    for index, wanted in enumerate(expected):
        assert texts[index] is originals[index]
        assert_same_bits(texts[index], wanted)
        assert mask.merge_one_(index, singly[index], images[index]) is singly[index]
        assert_same_bits(singly[index], wanted)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("start", [1, 2, 4])
def test_offset_views_leave_their_neighbours_alone(exact_target, dtype, start):
    mask = half_pruned(exact_target, [(1003,)])
    buffer, image = gradients(exact_target, [(1100,), (1003,)], dtype)
    expected = buffer.clone()
    expected[start : start + 1003] = torch.where(mask.to_dense()[0], buffer[start : start + 1003], image)
    mask.merge_([buffer[start : start + 1003]], [image])
    assert_same_bits(buffer, expected)


def test_elements_pair_by_logical_index(exact_target):
    text, image = gradients(exact_target, [(2, 3, 5, 7)] * 2)
    last = text.contiguous(memory_format=torch.channels_last)
    mask = GradientMask([last])
    mask.prune_([last], 0.4)
    assert torch.equal(flat(mask.to_dense()), pruned_by_sorting([torch.ones(210) > 0], [text], 0.4))
    mask.merge_([last], [image.mT.contiguous().mT])
    assert torch.equal(last, torch.where(mask.to_dense()[0], text, image))


def test_many_tensors_of_mixed_dtypes(exact_target):
    shapes, dtypes = [(n % 70,) for n in range(400)], [torch.float32, torch.bfloat16, torch.float16] * 134
    texts, images = (list(map(torch.Tensor.to, gradients(exact_target, shapes), dtypes)) for _ in range(2))
    mask = GradientMask(texts)
    pruned = pruned_by_sorting(mask.to_dense(), texts, 0.3)
    mask.prune_(texts, 0.3)
    assert torch.equal(flat(mask.to_dense()), pruned)
    expected = torch.where(pruned, flat(texts), flat(images))
    assert torch.equal(flat(mask.merge_(texts, images)), expected)


def test_a_models_usual_step_is_merged_with_no_look_from_python(native_target, monkeypatch):
    texts, images = ([native_target.randn(n, grad=False) for n in range(1, 193)] for _ in range(2))
    mask = GradientMask(texts)
    mask.prune_(texts, 0.5)
    expected = [*map(torch.where, mask.to_dense(), texts, images)]
    monkeypatch.setattr(GradientMask, "_admit", None)
    torch.testing.assert_close(mask.merge_(texts, images), expected, atol=0, rtol=0)


def test_none_counts_as_zeros(exact_target):
    mask = half_pruned(exact_target, [(50,)] * 3)
    text, image = gradients(exact_target, [(50,)] * 2)
    dense, texts = mask.to_dense(), [text.clone(), None, None]
    mask.merge_(texts, [None, image, None])
    assert torch.equal(texts[0], text * dense[0])
    assert torch.equal(texts[1], image * ~dense[1])
    assert texts[2] is None

    expected = pruned_by_sorting(dense, [text, torch.zeros(50), torch.zeros(50)], 0.2)
    mask.prune_([text, None, None], 0.2)
    assert torch.equal(flat(mask.to_dense()), expected)


def test_gradients_that_autograd_shares_or_expands(exact_target):
    a, b, c = params = [exact_target.randn(40) for _ in range(3)]
    texts = list(torch.autograd.grad((a + b).square().sum() + c.sum(), params))
    assert texts[0].data_ptr() == texts[1].data_ptr()
    assert texts[2].stride() == (0,)
    mask, images = half_pruned(exact_target, [(40,)] * 3), gradients(exact_target, [(40,)] * 3)
    expected = torch.where(flat(mask.to_dense()), flat(texts), flat(images))
    mask.merge_(texts, images)
    assert torch.equal(flat(texts), expected)


def test_autograd_notices_the_overwrite(exact_target):
    weight, (text, image) = exact_target.randn(8), gradients(exact_target, [(8,)] * 2)
    loss = (weight * text).sum()
    half_pruned(exact_target, [(8,)]).merge_([text], [image])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@given(
    sizes=st.lists(st.integers(0, 300), min_size=1, max_size=5),
    fractions=st.lists(st.floats(0, 1), min_size=1, max_size=3),
    scale=st.sampled_from([1e-42, 1e-6, 1.0]),
    tied=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    scope=st.sampled_from(["global", "tensor"]),
)
def test_prune_equals_a_stable_sort(exact_target, sizes, fractions, scale, tied, dtype, scope):
    shapes = [(size,) for size in sizes]
    mask = GradientMask(gradients(exact_target, shapes), scope)
    for fraction in fractions:
        grads = [((x.round() if tied else x) * scale).to(dtype) for x in gradients(exact_target, shapes)]
        pairs = zip(mask.to_dense(), grads, strict=True)
        groups = [(mask.to_dense(), grads)] if scope == "global" else [([m], [g]) for m, g in pairs]
        expected = flat([pruned_by_sorting(*group, fraction) for group in groups])
        mask.prune_(grads, fraction)
        assert torch.equal(flat(mask.to_dense()), expected)
        assert mask.sparsity == int((~expected).sum()) / max(len(expected), 1)


@pytest.mark.parametrize(("threads", "dtype"), [(1, torch.float32), (3, torch.bfloat16)], ids=str)
def test_prune_across_chunks_and_threads(exact_target, threads, dtype):
    torch.set_num_threads(threads)
    shapes = [(200_003,), (7,), (70_000,)]
    mask, grads = half_pruned(exact_target, shapes), gradients(exact_target, shapes, dtype)
    expected = pruned_by_sorting(mask.to_dense(), grads, 0.1)
    mask.prune_(grads, 0.1)
    assert torch.equal(flat(mask.to_dense()), expected)


@pytest.mark.parametrize("scope", ["global", "tensor"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [INF, -INF, NAN])
def test_prune_refuses_a_non_finite_value_only_where_it_would_rank(exact_target, scope, dtype, value):
    grads = gradients(exact_target, [(40,), (45,)], dtype)
    mask = GradientMask(grads, scope)
    mask.prune_(grads, 0.2)
    before, sparsity = mask.to_dense(), mask.sparsity
    spoiled = grads[1].clone()
    spoiled[before[1].nonzero()[-1]] = value
    with pytest.raises(ValueError, match="non-finite"):
        mask.prune_([grads[0], spoiled], 0.2)
    assert torch.equal(flat(mask.to_dense()), flat(before))
    assert mask.sparsity == sparsity

    mask.prune_([grads[0], grads[1].masked_fill(~before[1], value)], 0.2)
    assert mask.sparsity == 0.4


def test_state_survives_safetensors(exact_target):
    mask, loaded = half_pruned(exact_target), GradientMask(gradients(exact_target))
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(mask.state_dict())))
    assert torch.equal(flat(loaded.to_dense()), flat(mask.to_dense()))
    assert loaded.sparsity == mask.sparsity


VERSION_1 = {
    "version": torch.tensor(1),
    "shapes": torch.tensor([2, 2, 5, 0]),
    "bits": torch.tensor([0b1000_0101, 0b10, 0, 0, 1, 0, 0, 0], dtype=torch.uint8),
}


def test_format_version_1():
    mask = GradientMask([torch.empty(2, 5), torch.empty(())])
    mask.load_state_dict(VERSION_1)
    assert [x.tolist() for x in mask.to_dense()] == [[[1, 0, 1, 0, 0], [0, 0, 1, 0, 1]], 1]
    state = mask.state_dict()
    mask.prune_([None, None], 1)
    torch.testing.assert_close(state, VERSION_1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": torch.tensor(2)}, "format version 2"),
        ({"shapes": torch.tensor([2, 5, 2, 0])}, "other shapes"),
        ({"bits": VERSION_1["bits"][:4]}, r"state\['bits'\] must have shape"),
        ({"bits": VERSION_1["bits"] | 4}, "damaged"),
    ],
)
def test_wrong_state_changes_nothing(change, message):
    mask = GradientMask([torch.empty(2, 5), torch.empty(())])
    with pytest.raises(ValueError, match=message):
        mask.load_state_dict(VERSION_1 | change)
    assert flat(mask.to_dense()).all()


def test_float64_falls_back_aloud():
    grads = [torch.ones(2), torch.tensor([1 + 1e-12, 1 - 1e-12], dtype=torch.float64)]
    mask = GradientMask(grads)
    with pytest.warns(vitfast.FallbackWarning, match="float64"):
        mask.prune_(grads, 0.25)
    assert flat(mask.to_dense()).tolist() == [True, True, True, False]


@pytest.mark.parametrize("device", NATIVE_DEVICES)
def test_compiles_into_one_graph(device):
    target = Target("native", device)
    mask = half_pruned(target, [(50,), (3, 4)])
    texts, images = (gradients(target, [(50,), (3, 4)]) for _ in range(2))
    dense = mask.to_dense()
    expected = list(map(torch.where, dense, texts, images))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step():
        single = ops.masked_grad_merge(texts[0], images[0], dense[0])
        mask.merge_(texts, images)
        return single

    assert torch.equal(step(), expected[0])
    assert torch.equal(flat(texts), flat(expected))


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


X = torch.zeros(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: GradientMask([]), ValueError, "params is empty"),
        (lambda _: GradientMask(X), TypeError, "params must be a list"),
        (lambda _: GradientMask([("name", X)]), TypeError, r"params\[0\] must be a tensor"),
        (lambda _: GradientMask([X], "layer"), ValueError, "scope"),
        (lambda mask: mask.merge_([X], [X, X]), ValueError, "text_grads has 1 entries"),
        (lambda mask: mask.merge_([X, X], [X, X[:2]]), ValueError, r"image_grads\[1\] must have shape"),
        (lambda mask: mask.merge_([X, X], [X, X.half()]), TypeError, r"image_grads\[1\] must have dtype"),
        (lambda mask: mask.merge_([X, X.long()], [X, X]), TypeError, r"text_grads\[1\] must have dtype"),
        (lambda mask: mask.merge_([X, X], [X, X.to("meta")]), ValueError, "is on device meta"),
        (lambda mask: mask.merge_([X, X.to_sparse()], [X, X]), TypeError, "dense"),
        (lambda mask: mask.merge_one_(0, freed(X.clone()), X), ValueError, "freed"),
        (lambda mask: mask.merge_one_(2, X, X), IndexError, "index"),
        (lambda mask: mask.prune_([X, X], 1.5), ValueError, "fraction"),
        (lambda mask: mask.prune_([X, X], NAN), ValueError, "fraction"),
        (lambda mask: mask.prune_([X.to("meta")] * 2, 0.5), ValueError, "meta device"),
        (lambda mask: mask.load_state_dict({}), ValueError, "no 'version'"),
        (lambda _: ops.masked_grad_merge(X, X, X), TypeError, "mask must have dtype"),
        (lambda _: ops.masked_grad_merge(X, X[:1], X > 0), ValueError, "image_grad must have shape"),
        (lambda _: ops.masked_grad_merge(None, None, X > 0), TypeError, "both be None"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(GradientMask([X, X]))
