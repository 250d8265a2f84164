"""A trained model with its tokenizer and setup: from detected regions to captions, answers and scores."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import default_collate

from vitfast.io import check_finite, load_complete
from vitfast.nn import pool
from vitfast.oscar._classifiers import ImageBertForSequenceClassification
from vitfast.oscar._config import BertConfig
from vitfast.oscar._data.source import RELEASED
from vitfast.oscar._decoding.machine import MachineBuilder, choose_constraints
from vitfast.oscar._files import PathLike, find_file
from vitfast.oscar._inputs import Example, Image, Inputs
from vitfast.oscar._pretrained import read_weights
from vitfast.oscar._recipes import RECIPES
from vitfast.oscar._setup import ANSWER_FILES, Setup, read_answers
from vitfast.oscar._tokenizer import BertTokenizer
from vitfast.training import Recipe, fingerprint

_SOURCE = "OSCAR+"


class Pipeline:
    """`caption`, `answer` and `match` each take one batch, on any device, and return values on the host."""

    def __init__(self, model: Any, tokenizer: BertTokenizer, setup: Setup) -> None:
        self.model, self.tokenizer, self.setup = model, tokenizer, setup
        self.inputs, self.dtype = Inputs(tokenizer, setup.layout), torch.float32
        _check_fit(model.config, tokenizer, setup)

    @classmethod
    def load(cls, checkpoint: PathLike, task: str, answers: PathLike | None = None, **layout: object) -> Self:
        """From a folder or a Hugging Face name. It refuses a checkpoint that would leave a weight random.

        Args:
            task: a key of `RECIPES`. "vqa" and "gqa" take each other's models, as "caption" and "nocaps" do.
                "retrieval" also takes a pre-trained model, and matches with its contrastive head.
            answers: an ans2label file, for a checkpoint that holds none.
            layout: changes to the stored `Layout`.
        """
        setup, config = Setup.for_inference(checkpoint, task), BertConfig.from_pretrained(checkpoint)
        weights = read_weights(checkpoint)
        heads = {name.partition(".")[0] for name in weights}
        if task == "retrieval" and "classifier" not in heads and "cls.seq_relationship.weight" in weights:
            setup = Setup.for_inference(checkpoint, "pretrain")
        setup = setup.with_layout(**layout)
        if Setup.stored(checkpoint) is None:
            setup = dataclasses.replace(setup, detector=RELEASED)
        if task in ANSWER_FILES and setup.answers is None:
            if (answers := answers or find_file(checkpoint, *ANSWER_FILES.values())) is None:
                raise ValueError(f"{checkpoint} holds no answers: give its {ANSWER_FILES[task]} as --answers")
            setup = dataclasses.replace(setup, answers=read_answers(answers))
        model = load_complete(model_class(setup), checkpoint, config=config, state_dict=weights)
        return cls(model, BertTokenizer.from_pretrained(checkpoint, setup.do_lower_case), setup)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.setup.save(folder)

    def recipe(self) -> Recipe:
        setup, tokenizer = self.setup, self.tokenizer
        return {
            "task": setup.task,
            **dataclasses.asdict(setup.layout),
            **self.model.config.to_dict(),
            "the vocabulary": fingerprint(tokenizer.ids_to_tokens, tokenizer.do_lower_case),
            "the answer set": fingerprint(list((setup.answers or {}).items())),
        }

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Self:
        """`dtype` is that of autocast."""
        self.model.to(device)
        self.dtype = dtype
        return self

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @contextmanager
    def inference(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32):
            yield

    def caption(
        self, images: Sequence[Image], constrained: bool = False, num_beams: int = 5, **options: object
    ) -> list[tuple[str, float]]:
        """A caption and its confidence for each image. `constrained` makes it name the surest objects."""
        batch = self._batch([self.inputs.caption_prompt(image) for image in images])
        if constrained:
            phrases = [choose_constraints(zip(image.names, image.scores, strict=True)) for image in images]
            batch |= MachineBuilder(self.tokenizer, self.model.config.vocab_size)(phrases)
        with self.inference():
            texts, scores = self.generate(batch, num_beams=num_beams, **options)
        return list(zip(texts, check_finite(scores.exp().cpu(), _SOURCE).tolist(), strict=True))

    def generate(self, batch: Mapping[str, Tensor], **options: object) -> tuple[list[str], Tensor]:
        """Texts and mean log-probabilities, for a batch of `caption_prompt`s and maybe their machines."""
        tokenizer, layout = self.tokenizer, self.setup.layout
        ids, scores = self.model(
            **batch,
            **options,
            is_decode=True,
            use_cbs="fsm" in batch,
            max_length=layout.max_gen_length,
            add_od_labels=True,
            od_labels_start_posid=layout.max_seq_a_length,
            bos_token_id=tokenizer.cls_token_id,
            pad_token_id=tokenizer.pad_token_id,
            eos_token_ids=[tokenizer.sep_token_id],
            mask_token_id=tokenizer.mask_token_id,
        )
        texts = [tokenizer.decode(row, skip_special_tokens=True) for row in ids.flatten(0, 1).tolist()]
        return texts, scores.flatten()

    def answer(
        self, questions: Sequence[str], images: Sequence[Image], top: int = 1
    ) -> list[list[tuple[str, float]]]:
        """For each question and its image, the `top` answers with their scores."""
        batch = self._batch([self.inputs.question(*pair) for pair in zip(questions, images, strict=True)])
        with self.inference():
            logits = check_finite(self.model(**batch)[0].float().cpu(), _SOURCE)
        scores = logits.sigmoid() if self.model.loss_type == "bce" else logits.softmax(dim=1)
        texts, best = list(self.setup.answers or ()), logits.topk(min(top, logits.shape[1])).indices
        rows = zip(best.tolist(), scores.gather(1, best).tolist(), strict=True)
        return [[(texts[index], score) for index, score in zip(*row, strict=True)] for row in rows]

    def match(self, texts: Sequence[str], images: Sequence[Image], batch_size: int = 64) -> Tensor:
        """(images, texts): the probability that each text describes each image."""
        matcher = Matcher(self, texts, batch_size)
        return torch.stack([matcher(image) for image in images]).sigmoid()

    def _batch(self, examples: list[Example]) -> Example:
        return {name: value.to(self.device) for name, value in default_collate(examples).items()}


class Matcher:
    """Scores fixed texts against one image after another.

    Each text is embedded once, and each image's regions once. A batch has texts of one length, so it has no
    padding and nothing to wait for.
    """

    def __init__(self, pipeline: Pipeline, texts: Sequence[str], batch_size: int) -> None:
        self._pipeline, by_length = pipeline, defaultdict(list)
        segments = [
            pipeline.inputs.first_segment(text, pipeline.setup.layout.max_seq_length) for text in texts
        ]
        for index, segment in enumerate(segments):
            by_length[len(segment)].append(index)
        self._order = torch.tensor([index for group in by_length.values() for index in group]).argsort()
        with pipeline.inference():
            ids = ([segments[index] for index in group] for group in by_length.values())
            embedded = (pipeline.model.bert.embeddings(torch.tensor(x, device=pipeline.device)) for x in ids)
            self._groups = [group.split(batch_size) for group in embedded]

    def __call__(self, image: Image) -> Tensor:
        """Each text's log-odds of matching, on the host. Unlike probabilities, they do not tie at 1."""
        pipeline, odds = self._pipeline, []
        model, inputs, device = pipeline.model, pipeline.inputs, pipeline.device
        layout = pipeline.setup.layout
        tags = inputs.tag_ids(image.names)
        with pipeline.inference():
            regions = model.bert.embed_regions(
                image.features[None, : layout.max_img_seq_length].to(device).float()
            )
            for batches in self._groups:
                start = batches[0].shape[1]
                second = inputs.second_segment(tags, layout.max_seq_length - start)
                context, mask = torch.cat([self._embed_tags(second, start), regions], dim=1), None
                if layout.att_mask_type != "CLR":
                    mask = inputs.segment_mask(start, len(second), regions.shape[1]).to(device)[None, None]
                for captions in batches:
                    hidden = torch.cat([captions, context.expand(len(captions), -1, -1)], dim=1)
                    pooled = pool(model.bert.pooler, model.bert.encoder(hidden, mask, rows="first"))
                    odds.append(self._log_odds(pooled))
        return check_finite(torch.cat(odds).cpu(), _SOURCE)[self._order]

    def _log_odds(self, pooled: Tensor | None) -> Tensor:
        model = self._pipeline.model
        if self._pipeline.setup.task == "pretrain":  # class 0 is the matched triple
            logits = model.cls.seq_relationship(pooled).float()
            return logits[:, 0] - logits[:, 1:].logsumexp(dim=1)
        logits = model.classifier(pooled).float()
        return logits[:, -1] - logits[:, :-1].sum(dim=1)

    def _embed_tags(self, ids: list[int], start: int) -> Tensor:
        rows = [ids, [1] * len(ids), list(range(start, start + len(ids)))]  # with their types and positions
        inputs = torch.tensor(rows, dtype=torch.long).to(self._pipeline.device, non_blocking=True)
        return self._pipeline.model.bert.embeddings(*inputs[:, None])


def model_class(setup: Setup) -> Any:
    joined = setup.task == "nlvr2" and not setup.layout.use_pair
    return ImageBertForSequenceClassification if joined else RECIPES[setup.task].model_class


def _check_fit(config: BertConfig, tokenizer: BertTokenizer, setup: Setup) -> None:
    layout, limit = setup.layout, config.max_position_embeddings
    if len(tokenizer) > config.vocab_size:
        raise ValueError(f"the tokenizer has {len(tokenizer)} tokens, but the model only {config.vocab_size}")
    if layout.max_seq_length > limit:
        raise ValueError(f"max_seq_length is {layout.max_seq_length}, but the model has {limit} positions")
    if layout.max_seq_a_length and layout.max_gen_length > limit:
        raise ValueError(f"max_gen_length is {layout.max_gen_length}, but the model has {limit} positions")
    if setup.answers is not None and len(setup.answers) != config.num_labels:
        raise ValueError(f"there are {len(setup.answers)} answers, but the model has {config.num_labels}")
    if setup.task in ("retrieval", "nlvr2") and config.num_labels > 2:
        raise ValueError(f"a model with {config.num_labels} labels was not trained for {setup.task}")
