"""Classify scikit-image's sample photos with a published ViT, and time vitfast beside transformers."""

import copy
import statistics
import time

import skimage
import torch
import transformers

import vitfast

MODEL = "google/vit-base-patch16-224"
PHOTOS = ["chelsea", "coffee", "rocket", "astronaut"]
ROUNDS = 7

device = "cuda" if torch.cuda.is_available() else "cpu"
processor = transformers.ViTImageProcessorPil.from_pretrained(MODEL)
photos = [getattr(skimage.data, name)() for name in PHOTOS]
pixels = processor(photos, return_tensors="pt").pixel_values.to(device)
original = transformers.ViTForImageClassification.from_pretrained(MODEL).to(device)
models = {
    "transformers": original,
    "vitfast.fuse": vitfast.fuse(copy.deepcopy(original)),
    "vitfast.freeze": vitfast.freeze(copy.deepcopy(original)),
}

logits, seconds = {}, {name: [] for name in models}
kernels = "triton" if device == "cuda" else "native"
with torch.inference_mode(), vitfast.backend(kernels):  # forced, so that a missing build is an error
    for _ in range(1 + ROUNDS):
        for name, model in models.items():
            start = time.perf_counter()
            logits[name] = model(pixels).logits.cpu()
            seconds[name].append(time.perf_counter() - start)

for photo, scores in zip(PHOTOS, logits["vitfast.freeze"].softmax(dim=1), strict=True):
    print(f"{photo:<16}{scores.max():6.1%}  {original.config.id2label[scores.argmax().item()]}")

print(f"\n{len(PHOTOS)} photos, float32, {device}, {kernels} kernels, median of {ROUNDS} after a warm-up")
median = {name: statistics.median(times[1:]) for name, times in seconds.items()}
for name in models:
    gain, gap = median["transformers"] / median[name], (logits[name] - logits["transformers"]).abs().max()
    print(f"{name:<16}{1000 * median[name]:6.0f} ms  {gain:.2f}x  logits differ by at most {gap:.1e}")
