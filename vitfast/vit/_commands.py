"""`vitfast vit`: predict masked patches, or learn classes."""

import copy
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_MASKED_IMAGE_MODELING_MAPPING,
    AutoModel,
    AutoModelForMaskedImageModeling,
    PreTrainedConfig,
    PreTrainedModel,
)

import vitfast
from vitfast import labelling
from vitfast.io import check_model_size, find_images, load_complete, loading
from vitfast.labelling import Labeller, OneHead, Pictures, Pixels, Prediction, vision_config
from vitfast.training import Batch, FineTuning, HeldOut, Run
from vitfast.vit._pooled import classifier_kind


class Commands(labelling.Commands):
    def load(self, to_train: bool) -> OneHead:
        name, config = self.args.model, self._config()
        kind = classifier_kind(name, config)
        if getattr(self.args, "from_scratch", False):
            model, is_trained = self._new(kind, config), False
        else:
            model, is_trained = labelling.load_classifier(kind, name, config, to_train)
        model = self._at_size(kind, model)
        return OneHead(kind, model, is_trained, pixels=self._pixels_of(model))

    def pretrain(self) -> FineTuning:
        args, config, kind = self.args, self._config(), AutoModelForMaskedImageModeling
        if type(config) not in MODEL_FOR_MASKED_IMAGE_MODELING_MAPPING:
            raise ValueError(f"{args.model} is a {config.model_type} model, which has no decoder of patches")
        torch.manual_seed(self.run.settings.seed)
        new = ("decoder.", f"{config.model_type}.embeddings.mask_token")
        if args.from_scratch:
            model = self._new(kind, config)
        else:
            model = load_complete(
                kind, args.model, new, config=config, dtype=torch.float32, use_kernels=False
            )
        model = self._at_size(kind, model)
        pixels = self._pixels_of(model)

        def masked(path: str, **options: bool) -> MaskedPictures:
            files = find_images([path])
            return MaskedPictures(args.mask_rate, model.config, files, pixels, white=args.white, **options)

        held_out = [HeldOut(masked(path), path if args.eval[1:] else "") for path in args.eval]
        data = masked(args.train, training=True, augment=args.augment)
        options = {name: getattr(args, name) for name in ("mask_rate", "augment", "white")}
        return FineTuning(Labeller(vitfast.fuse(model), pixels=pixels), data, held_out, options)

    def _config(self) -> PreTrainedConfig:
        config = labelling.load_config(self.args.model)
        if hasattr(config, "encoder_stride"):
            config.encoder_stride = config.patch_size  # the decoder then gives each patch its pixels
        if side := self.args.image_size:
            patch = getattr(vision_config(config), "patch_size", 1)
            if not isinstance(patch, int) or side % patch:
                raise ValueError(f"--image-size must be a multiple of the patch size, {patch}")
            check_model_size(vision_config(config).to_dict() | {"image_size": side}, "")
            if getattr(self.args, "from_scratch", False):
                vision_config(config).image_size = side
        return config

    def _new(self, kind: type[AutoModel], config: PreTrainedConfig) -> PreTrainedModel:
        with loading(self.args.model, "config"):
            return kind.from_config(config).float()

    def _pixels_of(self, model: nn.Module) -> Pixels:
        args = self.args
        is_saved = self.begun and Path(args.out, "config.json").exists()  # it is written after the checkpoint
        return labelling.pixels_for(model, args.out if is_saved else args.model, args.image_size)

    def _at_size(self, kind: type[AutoModel], model: PreTrainedModel) -> PreTrainedModel:
        """With its positions interpolated for good, if it does not do that for each picture."""
        side = self.args.image_size
        if not side or not labelling.has_fixed_size(model) or side == vision_config(model.config).image_size:
            return model
        vision_config(config := copy.deepcopy(model.config)).image_size = side
        resized, state = self._new(kind, config), model.state_dict()
        embeddings = next(part for part in model.modules() if hasattr(part, "interpolate_pos_encoding"))
        for name, table in resized.named_parameters():
            if table.shape != state[name].shape:
                tokens = table.view(1, -1, table.shape[-1])
                state[name] = embeddings.interpolate_pos_encoding(tokens, side, side).reshape(table.shape)
        resized.load_state_dict(state)
        return resized


class MaskedPictures(Pictures):
    def __init__(self, rate: float, config: PreTrainedConfig, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if not rate:
            raise ValueError("--mask-rate must be above 0")
        self.patches = (config.image_size // config.patch_size) ** 2
        self.hidden = max(1, round(rate * self.patches))

    def __getitem__(self, index: int) -> Batch:
        return super().__getitem__(index) | {"bool_masked_pos": torch.randperm(self.patches) < self.hidden}

    def predict(
        self, labeller: Labeller, run: Run, batch_size: int | None = None, probabilities: bool = False
    ) -> list[Prediction]:
        """Each picture's answer is its batch's loss: the mean absolute error of the masked pixels."""

        def of_batch(batch: Batch) -> list[Prediction]:
            return [Prediction(float(labeller.model(**batch).loss))] * len(batch["pixel_values"])

        return self.checked(run.map(of_batch, self, self.collate, batch_size))

    def score(self, predictions: list[Prediction]) -> dict[str, float]:
        return {"loss": fmean(prediction.answer for prediction in predictions)}
