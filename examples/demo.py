"""Classify scikit-image's sample photos with a published ViT, and time vitfast beside transformers."""

import statistics
import time

import skimage
import torch
import transformers

import vitfast
from vitfast.vit import ViTForImageClassification

MODEL = "google/vit-base-patch16-224"
PHOTOS = ["chelsea", "coffee", "rocket", "astronaut"]
ROUNDS = 7

device = "cuda" if torch.cuda.is_available() else "cpu"
processor = transformers.ViTImageProcessorPil.from_pretrained(MODEL)
pixels = processor([getattr(skimage.data, name)() for name in PHOTOS], return_tensors="pt").pixel_values.to(
    device
)
models = {
    "transformers": transformers.ViTForImageClassification.from_pretrained(MODEL).to(device),
    "vitfast": ViTForImageClassification.from_pretrained(MODEL).to(device),
}

logits, seconds = {}, {name: [] for name in models}
kernels = "triton" if device == "cuda" else "native"
with torch.inference_mode(), vitfast.backend(kernels):  # forced, so that a missing build is an error
    for _ in range(1 + ROUNDS):
        for name, model in models.items():
            start = time.perf_counter()
            logits[name] = model(pixels).logits.cpu()
            seconds[name].append(time.perf_counter() - start)

for photo, scores in zip(PHOTOS, logits["vitfast"].softmax(dim=1), strict=True):
    print(f"{photo:<14}{scores.max():6.1%}  {models['vitfast'].config.id2label[scores.argmax().item()]}")

median = {name: statistics.median(times[1:]) for name, times in seconds.items()}
print(
    f"\n{len(PHOTOS)} photos, float32, {device}, {kernels} kernels, median of {ROUNDS} runs after a warm-up"
)
for name in models:
    print(f"{name:<14}{1000 * median[name]:6.0f} ms   {median['transformers'] / median[name]:.2f}x")
print(
    f"largest difference between their logits: {(logits['vitfast'] - logits['transformers']).abs().max():.1e}"
)
