"""ViT-BERT.

A step is forward and backward on an image batch and a text batch, with dropout, and then AdamW. The teachers
are left out, and so are the mask's five updates, which are timed among the kernels. No text is
padded, and every runner's vocabulary head runs at the masked positions only.
"""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from transformers.models.vit.modeling_vit import ViTLayer

from benchmarks.peers import eager_and_compiled
from benchmarks.race import Entry
from benchmarks.rows import BF16, F32, SHORT_NAMES, cpu, gpu, readme
from benchmarks.test_models import TINY
from vitfast._bench.measure import assert_agree
from vitfast.vit_bert import IterativeMasking, ViTBert, ViTBertConfig

TOKENS, MASKED = 128, 19


class Step:
    """A model halfway through training, with one batch. `dtype` is that of autocast."""

    def __init__(self, device, tiny, images, texts, dtype):
        batch = f"{images} image{'s' * (images > 1)} and {texts} x {TOKENS} tokens"
        self.dtype = dtype
        self.name = f"ViT-BERT base, a masked step on {batch}, {SHORT_NAMES[dtype]}"
        config = ViTBertConfig.base(**TINY | {"image_size": 32, "vocab_size": 50} if tiny else {})
        images, texts = (1, 1) if tiny else (images, texts)
        self.autocast = partial(torch.autocast, device, dtype, enabled=dtype != F32)
        with torch.device(device):
            self.model = ViTBert(config)
            self.model.add_head("image", 1000)
            ids = torch.randint(config.vocab_size, (texts, TOKENS))
            self.text = {
                "input_ids": ids,
                "labels": ids.where(torch.rand(ids.shape).argsort() < MASKED, -100),
            }
            pixels = torch.randn(images, 3, config.image_size, config.image_size)
            self.image = {"pixel_values": pixels, "labels": torch.randint(1000, (images,))}
        self.shared = list(self.model.encoder.parameters())
        self.masking = IterativeMasking(self.shared)
        # The rate is zero so that all runners keep the same weights; it changes no time.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0, fused=True)
        self.masking.mask.prune_([torch.randn_like(param) for param in self.shared], 0.5)
        self.masking.updates = self.masking.total_updates
        for param in self.model.parameters():  # AdamW's state is made now, outside every runner's peak
            param.grad = torch.zeros_like(param)
        self.timed(lambda: None)()

    def timed(self, backward):
        def step():
            torch.manual_seed(0)  # the same dropout, so that masking changes no gradient outside the encoder
            backward()
            outside = self.model.image_embeddings.positions.grad
            self.optimizer.step()
            self.optimizer.zero_grad()
            return outside

        return step

    def gradients(self, backward):
        """Of the first layer, which depend on all the others; without dropout."""
        self.model.eval()
        backward()
        found = self.model.encoder.layers[0].intermediate.weight.grad
        self.model.train().zero_grad()
        return found

    def loss(self, batch):
        with self.autocast():
            head = "image" if "pixel_values" in batch else "masked_tokens"
            return self.model(**batch, head=head, head_only=True).loss

    def masked(self):
        self.loss(self.text).backward()
        with self.masking.image_gradients():
            self.loss(self.image).backward()

    def summed(self):
        (self.loss(self.text) + self.loss(self.image)).backward()

    def summed_in_turn(self):
        self.loss(self.text).backward()
        self.loss(self.image).backward()


class OnTransformers(nn.Module):
    """The same parameters, in transformers' pre-norm layers with SDPA."""

    def __init__(self, model):
        super().__init__()
        self.model, self.layers = model, nn.ModuleList()
        sizes = {name: getattr(model.config, name) for name in (*TINY, "hidden_dropout_prob")}
        config = transformers.ViTConfig(**sizes, attention_probs_dropout_prob=0.1, attn_implementation="sdpa")
        for ours in model.encoder.layers:
            with torch.device("meta"):
                self.layers.append(layer := ViTLayer(config))
            attention, mlp = layer.attention, layer.mlp
            attention.q_proj, attention.k_proj, attention.v_proj = ours.query, ours.key, ours.value
            attention.o_proj, mlp.fc1, mlp.fc2 = ours.attention_output, ours.intermediate, ours.output
            layer.layernorm_before, layer.layernorm_after = ours.attention_norm, ours.mlp_norm

    def forward(self, text, image):
        model, embeddings, rows = self.model, self.model.image_embeddings, text["labels"] != -100
        words = self.encode(model.text_embeddings(text["input_ids"]))[rows]
        patches = embeddings.projection(image["pixel_values"]).flatten(2).mT
        tokens = torch.cat([embeddings.class_token.expand(len(patches), 1, -1), patches], dim=1)
        first = self.encode(embeddings.dropout(tokens + embeddings.positions))[:, 0]
        return (
            F.cross_entropy(model.vocabulary_head(words), text["labels"][rows]),
            F.cross_entropy(model.heads["image"](first), image["labels"]),
        )

    def encode(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden)
        return self.model.encoder.norm(hidden)


@pytest.fixture(scope="module", params=[readme(cpu((1, 2, F32))), gpu((128, 128, BF16))])
def step(request, device, tiny):
    torch.manual_seed(0)
    return Step(device, tiny, *request.param)


def test_masked_step(race, step):
    peer, masks = OnTransformers(step.model), step.masking.mask.to_dense()

    def two_sets(encode):
        peer.layers.train(step.model.training)
        peer.encode = encode
        with step.autocast():
            text_loss, image_loss = peer(step.text, step.image)
        text_loss.backward()
        text_grads = [param.grad for param in step.shared]
        step.model.encoder.zero_grad()
        image_loss.backward()
        for param, mask, text_grad in zip(step.shared, masks, text_grads, strict=True):
            torch.where(mask, text_grad, param.grad, out=param.grad)

    forms = eager_and_compiled("transformers", peer.encode, race.device)
    peers = {name: partial(two_sets, encode) for name, encode in forms.items()}

    unmasked = {"vitfast, losses summed": step.summed, "vitfast, gradients summed": step.summed_in_turn}
    ours, timed = (
        step.timed(step.masked),
        {name: step.timed(each) for name, each in (peers | unmasked).items()},
    )

    def check():
        found, expected = step.gradients(step.masked), step.gradients(peers["transformers"])
        assert_agree(found.to(step.dtype), expected.to(step.dtype))
        assert_agree([timed[name]() for name in unmasked], [ours()] * len(unmasked))

    entries = [
        Entry(step.name, ours, headline="ViT-BERT base, a masked step", peers=[*peers]),
        Entry(f"{step.name}, against no masking", ours, reach=0.98, peers=[*unmasked]),
    ]
    race.together(entries, timed, check=check)
