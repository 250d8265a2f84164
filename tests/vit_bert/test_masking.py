import copy
import weakref

import pytest
import torch
from torch import nn

from vitfast.vit_bert import IterativeMasking


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(9, 10), nn.Tanh(), nn.Linear(10, 10, bias=False))  # 200 weights
        self.heads = nn.ModuleList([nn.Linear(10, 1), nn.Linear(10, 1)])

    def forward(self, x, head):
        return (self.heads[head](self.shared(x)).float() - x[:, head, None]).square().mean()


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def step(model, masking, passes=1, dtype=None):
    """Returns the text and the image gradient of the shared parameters, from a copy of the model."""
    device = model.heads[0].weight.device
    twin, batches = copy.deepcopy(model), torch.randn(2, passes, 4, 9).to(device)

    def backward(model, head):
        for batch in batches[head]:
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = model(batch, head)
            loss.backward()

    model.zero_grad()
    backward(model, 0)
    with masking.image_gradients():
        backward(model, 1)
    alone = []
    for head in (0, 1):
        twin.zero_grad()
        backward(twin, head)
        alone.append(flat(parameter.grad for parameter in twin.shared.parameters()))
        assert torch.equal(model.heads[head].weight.grad, twin.heads[head].weight.grad)
    return alone


@pytest.mark.parametrize(
    ("beta", "delta", "sparsities"),
    [
        (0.5, 0.1, [0.1, 0.1, 0.2, 0.2, 0.3, 0.3, 0.4, 0.4, 0.5, 0.5, 0.5, 0.5]),
        (0.5, 0.2, [0.2, 0.2, 0.4, 0.4, 0.5, 0.5, 0.5]),
        (0.27, 0.09, [0.09, 0.09, 0.18, 0.18, 0.27, 0.27, 0.27]),
        (0, 0.1, [0, 0]),
    ],
)
def test_schedule_lands_on_beta(beta, delta, sparsities):
    masking = IterativeMasking((model := TwoHeads()).shared.parameters(), beta, delta, interval=2)
    for sparsity in sparsities:
        step(model, masking)
        assert masking.sparsity == sparsity
    assert masking.updates == len(set(sparsities) - {0})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("scope", ["global", "tensor"])
def test_gradient_is_the_selection(device, passes, dtype, scope):
    model = TwoHeads().to(device)
    masking = IterativeMasking(model.shared.parameters(), delta=0.3, interval=9, scope=scope)
    for index in range(2):
        text, image = step(model, masking, passes, dtype)
        mask = flat(masking.mask.to_dense())
        assert torch.equal(flat(p.grad for p in model.shared.parameters()), torch.where(mask, text, image))
        if index == 0 and scope == "global":
            assert text[~mask].abs().max() <= text[mask].abs().min()
    shares = {round(1 - mask.float().mean().item(), 6) for mask in masking.mask.to_dense()}
    assert (shares == {0.3}) == (scope == "tensor")


def test_loss_scaling_and_overflow():
    weight = nn.Parameter(torch.zeros(4))
    masking = IterativeMasking([weight], delta=0.25, interval=1)
    optimizer, scaler, inf = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu", 1024), torch.inf

    def change(text, image):
        before = weight.detach().clone()
        optimizer.zero_grad()
        scaler.scale(weight @ torch.tensor(text)).backward()
        with masking.image_gradients():
            scaler.scale(weight @ torch.tensor(image)).backward()
        scaler.step(optimizer)
        scaler.update()
        return (before - weight).tolist(), masking.updates

    assert change([inf, 2, 3, 4], [5.0, 6, 7, 8]) == ([0, 0, 0, 0], 0)  # skipped, and never ranked
    assert change([1.0, 2, 3, 4], [5, 6, inf, 8]) == ([5, 2, 3, 4], 1)
    assert change([inf, 4, 3, 2], [5.0, 6, 7, 8]) == ([5, 4, 3, 8], 2)
    assert change([1.0, 2, 3, 4], [5, 6, 7, inf]) == ([0, 0, 0, 0], 2)
    assert scaler.get_scale() == 256


def test_a_parameter_that_one_loss_does_not_reach():
    text_only, image_only, frozen = (nn.Parameter(torch.zeros(4), requires_grad=i < 2) for i in range(3))
    masking = IterativeMasking([text_only, image_only, frozen], beta=0.75, delta=0.75)
    (text_only @ torch.tensor([1.0, 2, 3, 4])).backward()
    with masking.image_gradients():
        image_only.sum().backward()
    assert (text_only.grad.tolist(), image_only.grad.tolist()) == ([0, 0, 3, 4], [1, 1, 1, 1])


def test_image_gradients_are_merged_in_place_and_freed_one_by_one():
    shared = list((model := TwoHeads()).shared.parameters())
    masking, made, alive = IterativeMasking(shared), [], []
    model(torch.randn(4, 9), 0).backward()
    places = [parameter.grad.data_ptr() for parameter in shared]

    def note(grad):
        alive.append(sum(earlier() is not None for earlier in made))
        made.append(weakref.ref(grad.untyped_storage()))

    for parameter in shared:
        parameter.register_hook(note)
    with masking.image_gradients():
        model(torch.randn(4, 9), 1).backward()
    assert alive == [0, 0, 0]
    assert [parameter.grad.data_ptr() for parameter in shared] == places


@pytest.mark.parametrize("more_text", [False, True])
def test_accumulating_in_the_wrong_order_is_refused(more_text):
    masking = IterativeMasking((model := TwoHeads()).shared.parameters())
    with pytest.raises(RuntimeError, match="must come before"), masking.image_gradients():
        pass
    step(model, masking)
    model.zero_grad(set_to_none=False)
    model(torch.randn(4, 9), 0).backward()
    with masking.image_gradients():
        model(torch.randn(4, 9), 1).backward()
    with pytest.raises(RuntimeError, match="not zeroed"):
        model(torch.randn(4, 9), 0).backward() if more_text else masking.image_gradients().__enter__()
