"""`cmbn.convert` on third-party networks, in third-party training loops."""

import copy

import cv2
import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from torch.utils.data import DataLoader

import cmbn
from cmbn.models.norm.conversion.layer import ConvertedNorm
from cmbn.utils.images import read_image

from helpers import get_shared_path

pytestmark = pytest.mark.filterwarnings("ignore")

ACCUMULATED, LEARNING_RATE = 4, 0.01


def make_examples(count=19, side=32):
    """In mini-batches of 2, an epoch ends with a short mini-batch in a short batch."""
    generator = torch.Generator().manual_seed(0)
    return [{"pixel_values": torch.randn(3, side, side, generator=generator), "labels": n % 3} for n in range(count)]


def build_resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=3)
    return cmbn.convert(transformers.ResNetForImageClassification(config), burn_in=1)


def list_norms(model):
    return [layer for layer in model.modules() if isinstance(layer, ConvertedNorm)]


def assert_accumulated_through(model, update_count):
    for layer in list_norms(model):
        assert layer.driver.counts["update_count"] == update_count
        assert layer.driver.state_dict()["covariance"].any()


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = build_resnet()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LEARNING_RATE)


def test_lightning_trains_as_a_plain_loop_does_and_resumes():
    def fit_model(epochs, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, accumulate_grad_batches=ACCUMULATED, **quiet)
        trainer.fit(module := Lit(), DataLoader(make_examples(), 2), **options)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return module.model

    plain, batches = build_resnet(), list(DataLoader(make_examples(), 2))
    optimizer = torch.optim.SGD(plain.parameters(), LEARNING_RATE)
    for start in [0, 4, 8] * 2:
        for batch in batches[start : start + ACCUMULATED]:
            (plain(**batch).loss / ACCUMULATED).backward()
        optimizer.step()
        optimizer.zero_grad()
    fit_model(1)
    for model in (fit_model(2), fit_model(2, ckpt_path="1.ckpt")):
        assert_accumulated_through(model, 6)
        assert_close(model.state_dict(), plain.state_dict())


def train_with_transformers(model, data, out, resume=None, mini_batch=2, **options):
    arguments = transformers.TrainingArguments(
        out,
        per_device_train_batch_size=mini_batch,
        gradient_accumulation_steps=ACCUMULATED,
        num_train_epochs=2,
        save_strategy="epoch",
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    transformers.Trainer(model, arguments, train_dataset=data).train(resume)
    return model


def test_transformers_trainer_accumulates_saves_and_resumes():
    whole = train_with_transformers(build_resnet(), make_examples(), "whole", learning_rate=LEARNING_RATE)
    resumed = train_with_transformers(
        build_resnet(), make_examples(), "resumed", "whole/checkpoint-3", learning_rate=LEARNING_RATE
    )
    assert_accumulated_through(whole, 6)
    # safetensors drops the metadata that holds the window, so the resumed run refills it from the running statistics.
    start, actual, expected = (parameters_to_vector(each.parameters()) for each in (build_resnet(), resumed, whole))
    assert (actual - expected).norm() < 0.2 * (expected - start).norm()
    unconverted = transformers.ResNetForImageClassification.from_pretrained("whole/checkpoint-6")
    images = make_examples()[0]["pixel_values"][None]
    assert torch.equal(unconverted(images).logits, whole.eval()(images).logits)


@pytest.mark.slow
def test_resnet_50_at_one_image_predicts_as_with_bn_at_16():
    """Downloads microsoft/resnet-50."""
    original = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    files = sorted(get_shared_path("datasets/coco50").rglob("*.jpg"))[:32]
    pixels = np.stack([cv2.resize(read_image(file), (224, 224), interpolation=cv2.INTER_AREA) for file in files])
    images = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
    with torch.no_grad():
        model, logits = cmbn.convert(copy.deepcopy(original)), original(images).logits
        assert torch.equal(model(images).logits, logits)
        model.train(), original.train()
        actual, bn_16, bn_1 = (
            F.cross_entropy(torch.cat([each(part).logits for part in images.split(size)]), logits.argmax(1))
            for each, size in ((model, 1), (original, 16), (original, 1))
        )
    assert actual < 1.1 * bn_16 < bn_1

    data = [
        {"pixel_values": image, "labels": label}
        for image, label in zip(images[:10], logits.argmax(1).tolist(), strict=False)
    ]
    train_with_transformers(model, data, "out", mini_batch=1)
    assert len(list_norms(model)) == 53
    assert all(layer.source and layer.driver.accumulator.counts["previous_image_count"] for layer in list_norms(model))
    with torch.no_grad():
        assert (model.eval()(images[:10]).logits.argmax(1) == logits[:10].argmax(1)).float().mean() >= 0.8
