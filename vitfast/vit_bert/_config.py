"""ViT-BERT's settings."""

from dataclasses import field

from transformers import AutoConfig, BertConfig

from vitfast.io import check_model_size

FORMAT_VERSION = 1


class ViTBertConfig(BertConfig):
    """BERT's settings, which describe the shared encoder and the text side, and these:

    Args:
        norm: "pre" normalises before each sublayer, as ViT does; "post" after it, as BERT does.
        heads: the names of each task head's outputs. `ViTBert.add_head` keeps it up to date.
        image_size, patch_size: the sides of a picture and of a patch, in pixels.
        num_channels: 3 for colour, or 1 for grey.
        format_version: of the saved folder.
    """

    model_type = "vit-bert"

    norm: str = "pre"
    image_size: int = 224
    patch_size: int = 16
    num_channels: int = 3
    heads: dict[str, list[str]] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @classmethod
    def base(cls, **changes: object) -> "ViTBertConfig":
        """The sizes of BERT-base and ViT-B/16, which are also the defaults.

        Args:
            changes: fields to set otherwise.
        """
        return cls(**changes)

    @classmethod
    def large(cls, **changes: object) -> "ViTBertConfig":
        """The sizes of BERT-large and ViT-L/16.

        Args:
            changes: fields to set otherwise.
        """
        sizes = dict(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)  # noqa: C408
        return cls(**sizes | changes)


def check_config(config: ViTBertConfig) -> None:
    """Done when a model is built, since a config's fields can be set at any time before."""
    if config.format_version != FORMAT_VERSION:
        raise ValueError(
            f"the model has format version {config.format_version}; this vitfast reads {FORMAT_VERSION}"
        )
    check_model_size(config.to_dict())
    if config.norm not in ("pre", "post"):
        raise ValueError(f"norm must be 'pre' or 'post', not {config.norm!r}")
    if config.is_decoder:
        raise ValueError("is_decoder must be False: ViT-BERT is an encoder")
    check_multiple("image_size", config.image_size, "patch_size", config.patch_size)
    check_multiple("hidden_size", config.hidden_size, "num_attention_heads", config.num_attention_heads)


def check_multiple(name: str, value: int, unit_name: str, unit: int) -> None:
    if not (isinstance(value, int) and isinstance(unit, int) and 0 < unit <= value and value % unit == 0):
        raise ValueError(f"{name} ({value!r}) must be a whole, positive multiple of {unit_name} ({unit!r})")


AutoConfig.register(ViTBertConfig.model_type, ViTBertConfig)
