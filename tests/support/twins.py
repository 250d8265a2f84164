"""A vitfast model beside its transformers original, with the same weights."""

import torch
import transformers

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

# Right padding, none, and holes that include the first position.
MASK = torch.tensor([[1, 1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0, 1]])


def tiny_bert(**changes):
    return transformers.BertConfig(**TINY | NO_DROPOUT | {"vocab_size": 50, "num_labels": 3} | changes)


def tiny_vit(**changes):
    return transformers.ViTConfig(
        **TINY | NO_DROPOUT | {"image_size": 12, "patch_size": 4, "num_labels": 3} | changes
    )


def text_batch(device="cpu"):
    ids, types = torch.randint(1, 50, MASK.shape), torch.randint(2, MASK.shape)
    return {
        "input_ids": ids.to(device),
        "attention_mask": MASK.to(device),
        "token_type_ids": types.to(device),
    }


def twins(model_class, config, device="cpu", **options):
    original = getattr(transformers, model_class.__name__)(config, **options)
    with torch.no_grad():  # fresh biases are zero and fresh norms are one, which would hide mistakes
        for parameter in original.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    ours = model_class(config, **options)
    ours.load_state_dict(original.state_dict())
    return ours.to(device), original.to(device)


def assert_close(found, expected, tolerance=2e-5):
    """To `tolerance` of the largest expected value, or of 1."""
    scale = max(1.0, expected.abs().max().item() if expected.numel() else 0)
    torch.testing.assert_close(found, expected, atol=tolerance * scale, rtol=0)


def assert_same_outputs(found, expected, tolerance=2e-5):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_close(found, expected, tolerance)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same_outputs(tuple(found.values()), tuple(expected.values()), tolerance)
    elif expected is not None:
        for pair in zip(found, expected, strict=True):
            assert_same_outputs(*pair, tolerance)


def assert_same_gradients(ours, original, tolerance=2e-5):
    for (name, found), (expected_name, expected) in zip(
        ours.named_parameters(), original.named_parameters(), strict=True
    ):
        assert name == expected_name
        assert (found.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            assert_close(found.grad, expected.grad, tolerance)


def assert_same_step(ours, original, inputs, tolerance=2e-5, **our_options):
    """Outputs, and the gradients of the loss, or of every output where there is none."""
    outputs = ours(**inputs, **our_options), original(**inputs)
    assert_same_outputs(*outputs, tolerance)
    for output in outputs:
        tensors = [value for value in output.values() if isinstance(value, torch.Tensor)]
        (output["loss"] if "loss" in output else sum(tensor.sin().mean() for tensor in tensors)).backward()
    assert_same_gradients(ours, original, tolerance)


def assert_same_loss_curve(ours, original, batches):
    curves = []
    for model in (ours, original):
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
        for batch in batches:
            optimizer.zero_grad()
            losses.append(model(**batch).loss)
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach())
    assert_close(*curves, tolerance=1e-3)
    assert curves[0][-5:].mean() < curves[0][:5].mean() / 2
