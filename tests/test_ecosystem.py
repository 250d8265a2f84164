"""The drop-in models in the tools that people use transformers' models with."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import vitfast
from tests.support.calls import ALL, call
from tests.support.twins import assert_close, assert_same_gradients, text_batch, tiny_bert, tiny_vit, twins
from vitfast.bert import BertForMaskedLM, BertForSequenceClassification
from vitfast.vit import ViTForImageClassification


def labelled_text():
    return text_batch() | {"labels": torch.tensor([0, 1, 2])}


def test_trainer(tmp_path):
    batch = labelled_text()
    rows = [{name: value[row] for name, value in batch.items()} | {"unused": "text"} for row in range(3)]
    models = twins(BertForSequenceClassification, tiny_bert())
    predictions = []
    for index, model in enumerate(models):
        settings = transformers.TrainingArguments(
            tmp_path / str(index),
            max_steps=4,
            optim="sgd",
            learning_rate=0.1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_steps=4,
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(model, settings, train_dataset=rows)
        trainer.train()
        predictions.append(torch.from_numpy(trainer.predict(rows).predictions))
    assert_close(*predictions, tolerance=1e-4)
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "0" / "checkpoint-4")
    assert_close(saved(**batch).logits, predictions[0])


def test_pipelines():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(45))]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    processor = transformers.ViTImageProcessorPil(size={"height": 12, "width": 12})
    for task, model_class, config, tools, given in [
        ("fill-mask", BertForMaskedLM, tiny_bert(), {"tokenizer": tokenizer}, "w1 [MASK] w7"),
        (
            "text-classification",
            BertForSequenceClassification,
            tiny_bert(),
            {"tokenizer": tokenizer},
            "w1 w7",
        ),
        (
            "image-classification",
            ViTForImageClassification,
            tiny_vit(),
            {"image_processor": processor},
            Image.effect_noise((20, 20), 50),
        ),
    ]:
        found, expected = (
            transformers.pipeline(task, model.eval(), device="cpu", **tools)(given)
            for model in twins(model_class, config)
        )
        assert found == [entry | {"score": pytest.approx(entry["score"], abs=1e-5)} for entry in expected]


def test_lora():
    wrapped = []
    for model in twins(BertForSequenceClassification, tiny_bert()):
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False)
        wrapped.append(peft.get_peft_model(model, config))
    batch = labelled_text()
    outputs = [model(**batch) for model in wrapped]
    for output in outputs:
        output.loss.backward()
    assert_close(outputs[0].logits, outputs[1].logits)
    assert_same_gradients(*wrapped)
    assert_close(wrapped[0].merge_and_unload()(**batch).logits, outputs[1].logits)


@pytest.mark.parametrize("frozen", [False, True])
def test_export_with_a_dynamic_batch(frozen):
    ours, original = (model.eval() for model in twins(BertForSequenceClassification, tiny_bert()))
    batch = text_batch()
    shapes = torch.export.ShapesCollection()
    for value in batch.values():
        shapes[value] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(vitfast.freeze(ours) if frozen else ours, (), batch, dynamic_shapes=shapes)
    other = {name: value.flip(0, 1)[:2] for name, value in batch.items()}
    assert "vitfast._attention" in str(program.graph)
    assert_close(program.module()(**other).logits, original(**other).logits)


@pytest.mark.toolchain
def test_compiled_by_inductor():
    ours, original = twins(ViTForImageClassification, tiny_vit(num_hidden_layers=1))
    inputs = {"pixel_values": torch.randn(2, 3, 12, 12), "labels": torch.tensor([0, 2])}
    torch.compiler.reset()
    for model in (torch.compile(ours, fullgraph=True), original):
        model(**inputs).loss.backward()
    assert_same_gradients(ours, original)


def test_distributed_data_parallel():
    """DDP raises at the second step if skipped work left a parameter without its gradient."""
    ours, original = twins(BertForSequenceClassification, tiny_bert())
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = DistributedDataParallel(ours)
        for batch in (labelled_text(), labelled_text()):
            parallel(**batch).loss.backward(), original(**batch).loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_same_gradients(ours, original)


def test_ops_in_forked_workers_after_the_parent_used_threads():
    problems = [(name, make()) for name, make in ALL.items()]
    expected = [call(*problem) for problem in problems]
    loader = DataLoader(problems, num_workers=1, collate_fn=lambda batch: call(*batch[0]), timeout=300)
    torch.testing.assert_close(list(loader), expected)


def test_one_frozen_model_serves_several_threads():
    ours, original = twins(BertForSequenceClassification, tiny_bert())
    served, batches = vitfast.freeze(copy.deepcopy(ours)), [text_batch() for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for batch, output in zip(batches, pool.map(lambda batch: served(**batch), batches), strict=True):
            assert_close(output.logits, original(**batch).logits)
