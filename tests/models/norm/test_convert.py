"""`cmbn.convert` and `cmbn.revert`, in loops that know nothing of them."""

import copy
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import cmbn
from cmbn.models.norm import METHODS
from cmbn.models.norm.conversion.layer import ConvertedNorm

from blocks import EXACT, Block, flatten_channels, geometries, make_images
from converted_networks import build_converted, build_network, list_values, make_batches, train_model
from helpers import assert_same_state, clone_state


@geometries
@pytest.mark.parametrize("method", METHODS)
def test_converted_layer_trains_as_the_controlled_one(geometry, method):
    block = Block(geometry | {"bias": False}, method=method)
    model = nn.Sequential(copy.deepcopy(block.conv), nn.BatchNorm2d(6, dtype=torch.float64))
    model[1].load_state_dict(block.norm.state_dict())
    batches = make_batches(1, 1) + make_batches(1, 1 if method in ("cmbn", "cmbn-exact") else 3) * 12
    train_model(cmbn.convert(model, burn_in=0, method=method), batches)
    for batch in batches:
        block.train_step(batch)
    assert_close(list_values(model)[:-1], list_values(block)[:-1], **EXACT)  # but for num_batches_tracked


@geometries
def test_output_within_a_batch_is_bn_over_mini_batches_of_any_size(geometry):
    conv, seen = Block(geometry).conv, []
    model = cmbn.convert(nn.Sequential(conv, nn.BatchNorm2d(6, dtype=torch.float64)), burn_in=0)
    for inputs in (make_images(1), make_images(3), make_images(2, 9, 6), make_images(1, 12, 12)):
        seen.append(flatten_channels(conv(inputs)))
        expected = F.batch_norm(torch.cat(seen, 1)[None], None, None, training=True)[0, :, -seen[-1].shape[1] :]
        assert_close(flatten_channels(model(inputs)), expected, **EXACT)


def test_source_bias_gradient_is_zero_as_under_bn():
    model = train_model(build_converted(), make_batches())
    model(make_images(1)).sin().sum().backward()
    assert model[0].bias.grad.abs().max() < 1e-12 < 1e-3 < model[0].weight.grad.abs().max()


def test_state_moves_with_the_model():
    model = train_model(build_converted(), make_batches())
    expected = copy.deepcopy(model)(inputs := make_images(1))
    assert_close(model.float()(inputs.float()), expected.float())


@pytest.mark.parametrize(
    ("source", "norm", "shape"),
    [
        (lambda: nn.Linear(4, 6), nn.BatchNorm1d, ()),
        (lambda: nn.Conv1d(4, 6, 3, 2, groups=2), nn.BatchNorm1d, (9,)),
        (lambda: nn.Conv2d(4, 6, 4, padding="same"), nn.BatchNorm2d, (5, 6)),
        (lambda: nn.Conv2d(4, 6, 3, padding=2, padding_mode="reflect"), nn.SyncBatchNorm, (5, 6)),
        (lambda: nn.Conv3d(4, 6, (1, 2, 3), padding=1), nn.BatchNorm3d, (3, 4, 5)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding")
def test_each_kind_of_source_is_found_and_compensated(source, norm, shape):
    torch.manual_seed(0)
    model = cmbn.convert(nn.Sequential(source(), norm(6)).double(), burn_in=0)
    inputs = torch.randn(5, 4, *shape, dtype=torch.float64) + 1
    model(inputs[:4])
    with torch.no_grad():
        model[0].weight *= 3
        model[0].bias += 1
    expected = F.batch_norm(model[0](inputs), None, None, training=True)[4:]
    assert_close(model(inputs[4:]), expected, **EXACT)


def build_manual_optimizer(model):
    class Loop:
        def step(self):
            for parameter in model.parameters():
                parameter.data -= 0.05 * parameter.grad

        zero_grad = model.zero_grad

    return Loop()


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: torch.optim.SGD(model.parameters(), 0.05, fused=True),
        lambda model: torch.optim.SGD(model.parameters(), 0.05, foreach=True),
        build_manual_optimizer,
    ],
)
def test_each_kind_of_update_is_detected(optimizer):
    model = build_converted()
    train_model(model, make_batches(), optimizer=optimizer(model))
    assert_close(model.state_dict(), train_model(build_converted(), make_batches()).state_dict(), **EXACT)


def test_deferred_weight_gradient_matches_the_controlled_layer():
    """A converted layer takes the previous batch's length for this one's, so both start from the same state."""
    block, batches = Block(), make_batches(5)
    model = cmbn.convert(nn.Sequential(copy.deepcopy(block.conv), nn.BatchNorm2d(6, dtype=torch.float64)), burn_in=0)
    model[1].load_state_dict(block.norm.state_dict())
    train_model(model, batches[:1], optimizer=torch.optim.SGD(model.parameters(), 0))
    block.train_step(batches[0], learning_rate=0)
    train_model(model, batches[1:])
    for batch in batches[1:]:
        block.train_step(batch)
    assert_close(list_values(model)[:-1], list_values(block)[:-1], **EXACT)


def test_hard_warmup_is_plain_bn_and_is_sized_by_steps():
    actual, expected, batches = build_converted(steps=8, burn_in=None, method="cbn"), build_network(), make_batches()
    assert_close(*(list(train_model(model, batches[:2]).parameters()) for model in (actual, expected)), **EXACT)
    assert not torch.allclose(*(train_model(model, batches[2:3])[0].weight for model in (actual, expected)))


@pytest.mark.parametrize(("step_count", "min_fraction"), list(enumerate((0.45, 0.3, 0.15, 0, 0))))
def test_gradual_warmup_lowers_the_weight_of_the_mini_batch_until_a_tenth_of_steps(step_count, min_fraction):
    layer, (earlier, image) = cmbn.convert(nn.BatchNorm2d(4).double(), steps=40, window=2), make_images(2).split(1)
    optimizer = torch.optim.SGD(layer.parameters(), 0)
    for _ in range(step_count):
        layer(earlier)
        optimizer.step()
    layer(earlier)
    count = 2 + min(step_count, 3)
    copies = round(100 * count * min_fraction + 100 * (1 - min_fraction))
    window = torch.cat([earlier] * (100 * count - copies) + [image] * copies)
    assert_close(layer(image), F.batch_norm(window, None, None, training=True)[-1:], **EXACT)


def test_collect_statistics_gives_each_mini_batch_the_output_of_bn_on_the_whole_batch():
    model, reference = cmbn.convert(build_network()), build_network()
    for batch in make_batches(3, 10):
        reference.load_state_dict(model.state_dict())
        with cmbn.collect_statistics(model):
            model(torch.cat(batch))
        outputs = []
        train_model(model, [batch], lambda inputs, outputs=outputs: outputs.append(model(inputs)) or outputs[-1])
        assert_close(torch.cat(outputs), reference(torch.cat(batch)), **EXACT)
        assert_close(model[4].running_mean, reference[4].running_mean, **EXACT)


def test_outlying_image_does_not_multiply_its_gradient_through_a_deep_network():
    """With an EMA that grows with the image's own gradient, the result is 1e11 times BN's."""
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for _ in range(30)))
    model, batch = cmbn.convert(copy.deepcopy(plain), method="cmbn-exact", window=2), torch.randn(16, 4, 3, 3)
    batch[-1] *= 20
    with cmbn.collect_statistics(model):
        model(batch)
    for network, inputs in [(plain, batch), *((model, image) for image in batch.split(1))]:
        (network(inputs) - 1).square().sum().backward()
    actual, expected = (nn.utils.get_total_norm([each.grad for each in m.parameters()]) for m in (model, plain))
    assert actual < 10 * expected


def test_collect_statistics_rejects_an_unconverted_model():
    with pytest.raises(ValueError, match=r"cmbn\.convert"), cmbn.collect_statistics(build_network()):
        pass


@pytest.mark.parametrize("method", ["cmbn", "frozen"])
def test_update_bn_estimates_the_statistics_of_the_data(method):
    model, inputs = train_model(build_converted(method=method), make_batches()), make_images(64)
    model[0].weight.data.normal_()
    torch.optim.swa_utils.update_bn(inputs.split(1 if method == "cmbn" else 64), model)
    variance, mean = torch.var_mean(model[0](inputs).detach(), (0, 2, 3))
    assert_close((model[1].running_mean, model[1].running_var), (mean, variance), rtol=1e-3, atol=0)


def test_summarize_shows_phase_window_and_source():
    model = nn.Sequential(build_network(), nn.ReLU(), nn.BatchNorm2d(2).double(), nn.BatchNorm2d(2).double())
    train_model(cmbn.convert(model, exclude="3"), make_batches(2))
    assert [re.split(r"\s{2,}", line) for line in cmbn.summarize(model).splitlines()[2:]] == [
        ["0.1", "cmbn", "warm-up", "6/16", "0.0"],
        ["0.4", "cmbn", "warm-up", "6/16", "0.3"],
        ["2", "cmbn", "warm-up", "6/16", "none: no compensation"],
        ["3", "not converted"],
    ]
    assert isinstance(model[2], cmbn.CmBNBase)


def test_convert_and_revert_keep_outputs_parameters_and_state():
    model, inputs = train_model(build_network(), make_batches()).eval(), make_images(2)
    parameters, output, keys = list(model.parameters()), model(inputs), list(model.state_dict())
    assert cmbn.convert(model) is model
    assert torch.equal(model(inputs), output)
    assert isinstance(model[1], nn.BatchNorm2d)

    output = train_model(model.train(), make_batches()).eval()(inputs)
    assert model[1].driver.accumulator  # Its statistics were trained, so it had no warm-up.
    assert all(isinstance(value, torch.Tensor) for value in model.state_dict().values())
    assert list(model.state_dict()) == keys
    build_network().load_state_dict(model.state_dict())
    assert cmbn.revert(model) is model
    assert torch.equal(model(inputs), output)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert b"cmbn" not in pickle.dumps(model)
    build_network().load_state_dict(model.state_dict())
    build_converted().load_state_dict(model.state_dict())


class NormAct(nn.BatchNorm2d):
    """Shaped like timm's BatchNormAct2d, which calls the function itself."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, self.training, self.momentum, self.eps).relu_()


def test_subclass_keeps_its_activation():
    fused = build_network()
    fused[1], fused[2] = NormAct(6).double(), nn.Identity()
    train_model(cmbn.convert(fused, burn_in=0), make_batches())
    assert_close(list(fused.parameters()), list(train_model(build_converted(), make_batches()).parameters()), **EXACT)
    assert type(cmbn.revert(fused)[1]) is NormAct


def test_fx_inside_a_subclass_names_revert():
    with pytest.raises(RuntimeError, match=r"cmbn\.revert"):
        torch.fx.symbolic_trace(cmbn.convert(nn.Sequential(NormAct(6))))


def test_frozen_layers_stay_frozen():
    model = build_network()
    model[:2].requires_grad_(False)[1].eval()
    model[3].requires_grad_(False)
    before = clone_state(model[:4])
    train_model(cmbn.convert(model, burn_in=0), make_batches())
    assert_same_state(clone_state(model[:4]), before)
    assert model[4].driver.accumulator


def test_convert_warns_of_skipped_layers_and_obeys_exclude():
    model = nn.Sequential(
        nn.BatchNorm2d(2, track_running_stats=False), nn.LazyBatchNorm2d(), build_network(), build_network()
    )
    with pytest.warns(UserWarning, match="0, which keeps no running statistics; 1, which is lazy"):
        cmbn.convert(model, exclude=["2", model[3][1]])
    assert [name for name, each in model.named_modules() if isinstance(each, ConvertedNorm)] == ["3.4"]
    with pytest.warns(UserWarning, match="no BatchNorm layer"):
        cmbn.convert(nn.Linear(2, 2))


@pytest.mark.parametrize("options", [{"method": "gn"}, {"window": 0}, {"steps": 2.5}, {"exclude": "head"}])
def test_convert_rejects_bad_arguments_before_any_change(options):
    model = build_network()
    with pytest.raises(ValueError, match=next(iter(options))):
        cmbn.convert(model, **options)
    assert type(model[1]) is nn.BatchNorm2d


class NoSingleSource(nn.Module):
    """One layer reads a sum, one is shared by two sources, and one reads an output that was changed in place."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in range(4))
        self.norms = nn.ModuleList(
            [nn.BatchNorm2d(4, affine=False), nn.BatchNorm2d(4), nn.BatchNorm2d(4, momentum=None)]
        )

    def forward(self, x):
        x = self.norms[0](x + self.convs[0](x))
        x = self.norms[1](self.convs[1](x)) + self.norms[1](self.convs[2](x))
        return self.norms[2](self.convs[3](x).relu_())


def test_layer_without_a_single_source_accumulates_without_compensation():
    model = train_model(cmbn.convert(NoSingleSource().double(), burn_in=0), make_batches())
    assert all(norm.source is None and norm.driver.accumulator.counts["previous_image_count"] for norm in model.norms)
    assert all(value.isfinite().all() for value in list_values(model))
    layer, inputs = cmbn.convert(nn.BatchNorm2d(4).double(), burn_in=0), make_images(3)
    layer(inputs[:2])
    assert_close(layer(inputs[2:]), F.batch_norm(inputs, None, None, training=True)[2:], **EXACT)


def test_bn_after_global_pooling_learns_at_one_image():
    torch.manual_seed(0)
    head = nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    model = cmbn.convert(nn.Sequential(*head).double(), steps=150)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    compute_error = lambda inputs: F.mse_loss(model(inputs), inputs.mean((2, 3), keepdim=True))  # noqa: E731
    for _ in range(150):
        for _ in range(4):
            compute_error(make_images(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    assert compute_error(make_images(200)) < 0.15  # Guessing the mean gives 1.
