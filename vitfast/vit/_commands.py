"""`vitfast vit`: predict masked patches, or learn classes."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import ViTForMaskedImageModeling

from vitfast import labelling
from vitfast.io import check_model_size, find_images, load_complete, loading
from vitfast.labelling import IMAGE_HEAD, HeldOut, Labeller, Labelling, OneHead, Pictures
from vitfast.nn import adopt
from vitfast.training import Run, Settings
from vitfast.vit._models import ViTForImageClassification, ViTModel

_POSITIONS = "vit.embeddings.position_embeddings"


class Commands(labelling.Commands):
    def load(self, to_train: bool) -> OneHead:
        model = self._model(ViTForImageClassification, ("classifier.",) if to_train else ())
        return OneHead(model, normalisation=labelling.normalisation_of(self.args.model))

    def pretrain(self, settings: Settings) -> Labelling:
        args = self.args
        torch.manual_seed(settings.seed)
        model = self._model(ViTForMaskedImageModeling, ("decoder.", "vit.embeddings.mask_token"))
        adopt(model.vit, ViTModel)
        restorer = Restorer(model, normalisation=labelling.normalisation_of(args.model))

        def masked(path: str, **options: Any) -> MaskedPictures:
            return MaskedPictures(
                args.mask_rate, find_images([path]), model.config, restorer.normalisation, **options
            )

        held_out = [HeldOut(path if args.eval[1:] else "", IMAGE_HEAD, masked(path)) for path in args.eval]
        data = masked(args.train, training=True, augment=args.augment)
        return Labelling(
            restorer, IMAGE_HEAD, data, held_out, {"mask_rate": args.mask_rate, "augment": args.augment}
        )

    def _model(self, kind: Any, may_lack: tuple[str, ...]) -> Any:
        args, config = self.args, labelling.load_config(self.args.model, "vit")
        config.encoder_stride = config.patch_size  # the decoder then gives each patch its pixels
        resized = copy.deepcopy(config)
        if args.image_size:
            if not isinstance(config.patch_size, int) or args.image_size % config.patch_size:
                raise ValueError(f"--image-size must be a multiple of the patch size, {config.patch_size}")
            resized.image_size = args.image_size
            check_model_size(resized.to_dict(), "")
        if getattr(args, "from_scratch", False):
            with loading(args.model, "config"):
                return kind(resized).float()
        model = load_complete(
            kind, args.model, may_lack, config=config, dtype=torch.float32, use_kernels=False
        )
        return model if resized.image_size == config.image_size else _at_size(model, kind(resized))


class MaskedPictures(Pictures):
    def __init__(self, rate: float, files: Any, config: Any, *args: Any, **options: Any) -> None:
        super().__init__(files, config, *args, **options)
        if not rate:
            raise ValueError("--mask-rate must be above 0")
        self.patches = (config.image_size // config.patch_size) ** 2
        self.hidden = max(1, round(rate * self.patches))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return super().__getitem__(index) | {"masked": torch.randperm(self.patches) < self.hidden}

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Tensor]:
        masked = torch.stack([example["masked"] for example in examples])
        return super().collate(examples) | {"bool_masked_pos": masked}


class Restorer(Labeller):
    """Its loss is the mean absolute error of the masked patches' pixels."""

    def __call__(self, batch: Mapping[str, Any], head: str) -> Any:
        return self.model(**batch)

    def score(self, held_out: HeldOut, run: Run) -> dict[str, float]:
        losses = held_out.map(
            lambda batch: [float(self.model(**batch).loss)] * len(batch["pixel_values"]), run
        )
        return {"loss": sum(losses) / len(losses)}


def _at_size(model: Any, resized: Any) -> Any:
    side, state = resized.config.image_size, model.state_dict()
    state[_POSITIONS] = model.vit.embeddings.interpolate_pos_encoding(
        resized.get_parameter(_POSITIONS), side, side
    )
    resized.load_state_dict(state)
    return resized
