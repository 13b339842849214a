"""What a step of yolov4 costs a GPU in kernel launches and saved activations, counted on the meta device."""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cmbn.cfg import load_config
from cmbn.cfg.overrides import override_batch, override_net
from cmbn.data.loader import MiniBatch
from cmbn.engine.training.step import Backend
from cmbn.engine.training.trainer import Trainer
from cmbn.models.network import Network

PASS_COUNT = 8  # so that one of them samples the covariance
LAUNCHES = {"norm_act": 2, "norm_act_backward": 2, "native_batch_norm": 3, "_unsafe_view": 0}


class LaunchCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and "empty" not in name and func.namespace != "profiler":
            self.count += LAUNCHES.get(name, 1)
        return func(*args, **(kwargs or {}))


def build_trainer(norm, pass_count):
    config = override_batch(override_net(load_config("yolov4-cmbn"), norm=norm), pass_count, pass_count)
    trainer = Trainer(Network(config), torch.device("meta"), torch.float16)
    trainer.runner.set_backend(Backend(use_triton=True))
    trainer.runner.optimizer.step = lambda *_: None  # It is a few fused launches, which the meta device lacks.
    batch = [MiniBatch(torch.zeros(1, 416, 416, 3, dtype=torch.uint8), torch.zeros(1, 64, 5))] * pass_count
    return trainer, lambda: trainer.runner.launch_step(trainer.get_settings(config.net.max_batches * 3 // 4), batch)


@cache
def count_launches(norm):
    """Per pass, with its part of the weight update."""
    launch_step = build_trainer(norm, PASS_COUNT)[1]
    with LaunchCounter() as counter:
        launch_step()
    print(norm, counter.count / PASS_COUNT)
    return counter.count / PASS_COUNT


def test_pass_takes_at_most_1800_launches():
    assert 107 * 7 < count_launches("cmbn") <= 1800


def test_accumulation_adds_at_most_12_launches_per_layer_and_pass():
    assert 1 < (count_launches("cmbn") - count_launches("bn")) / 107 <= 12


def test_pass_saves_at_most_240_mb_of_activations():
    (trainer, launch_step), sizes = build_trainer("cmbn", 1), {}

    def record_size(tensor):
        sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        launch_step()
    sizes.pop(trainer.runner.parameters.data.untyped_storage())
    print(sum(sizes.values()) / 1e6)
    assert 100e6 < sum(sizes.values()) <= 240e6
