"""Converted layers under autocast, activation checkpointing, copying, torch.compile, torch.fx and DDP."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from blocks import EXACT, make_images
from converted_networks import build_converted, build_network, list_values, make_batches, train_model
from helpers import assert_same_state


def test_gradient_penalty_names_revert():
    inputs = make_images(1).requires_grad_()
    with pytest.raises(RuntimeError, match=r"cmbn\.revert"):
        torch.autograd.grad(build_converted()(inputs).sum(), inputs, create_graph=True)


def test_fx_traced_model_trains_the_same():
    traced = train_model(torch.fx.symbolic_trace(build_converted()), make_batches())
    assert_close(list_values(traced), list_values(train_model(build_converted(), make_batches())), **EXACT)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("passes", [1, 2])
def test_activation_checkpointing_changes_nothing(reentrant, passes):
    actual, plain = build_converted(), build_converted()
    run_checkpointed = lambda x: checkpoint(actual, x.requires_grad_(), use_reentrant=reentrant)  # noqa: E731
    train_model(actual, make_batches(), lambda x: sum(run_checkpointed(x * n) for n in range(1, passes + 1)))
    train_model(plain, make_batches(), lambda x: sum(plain(x * n) for n in range(1, passes + 1)))
    for a, b in zip(actual.state_dict().items(), plain.state_dict().items(), strict=True):
        assert a[0].endswith("num_batches_tracked") or torch.allclose(a[1], b[1], **EXACT), a[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_scaler_and_clipping_stays_close_to_float32(dtype):
    models = []
    for mixed in (False, True):
        model = build_converted().float()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        scaler = torch.amp.GradScaler("cpu", 256.0, enabled=mixed)
        for batch in make_batches(8, dtype=torch.float32):
            for inputs in batch:
                with torch.autocast("cpu", dtype, mixed):
                    loss = model(inputs).float().sin().mean()
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        models.append(model)
    start, full, half = (nn.utils.parameters_to_vector(each.parameters()) for each in (build_network(), *models))
    assert (half - full).norm() < 0.05 * (full - start).norm()


@pytest.mark.parametrize("later_dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gradient_ema_from_float16_follows_a_falling_loss_scale(later_dtype):
    """After overflows, or on resuming without a scaler."""

    def run_model(inputs, dtype=torch.float16):
        with torch.autocast("cpu", dtype):
            return model(inputs).float()

    gradients = []
    for scale in (2**-5, 2**-10):
        model = build_converted().float()
        train_model(model, make_batches(20, dtype=torch.float32), run_model)
        (scale * run_model(make_images(1).float(), later_dtype).sin().mean()).backward()
        gradients.append(model[0].weight.grad / scale)
    assert (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()


def test_skipped_overflow_leaves_the_state_finite():
    model = build_converted().float()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.05), torch.amp.GradScaler("cpu", 2.0**26)
    for batch in make_batches(30, dtype=torch.float32):
        for inputs in batch:
            with torch.autocast("cpu", torch.float16):
                loss = model(inputs).float().sin().mean()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert 2**12 < scaler.get_scale() < 2**26
    assert all(value.isfinite().all() for value in model.state_dict().values())
    assert not torch.equal(model[0].weight, build_network()[0].weight.float())


def reload_state(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    clone = build_converted()
    clone.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return clone


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), reload_state])
def test_copy_continues_as_the_original_does(clone):
    batches = make_batches(6)
    model = train_model(build_converted(), batches[:3])
    clone = clone(model)
    assert_same_state(*(train_model(each, batches[3:]).state_dict() for each in (model, clone)))


def test_compiled_model_trains_the_same_and_evaluates_in_one_graph():
    model = build_converted()
    train_model(model, make_batches(), torch.compile(model, backend="aot_eager"))
    assert_close(model.state_dict(), train_model(build_converted(), make_batches()).state_dict(), **EXACT)
    torch.compiler.reset()
    inputs = make_images(1)
    assert_close(torch.compile(model.eval(), backend="aot_eager", fullgraph=True)(inputs), model(inputs), **EXACT)


def test_host_reads_end_with_the_first_update():
    """Until an update changes a version counter, the layers compare values, which would wait for a GPU."""
    model, reads = build_converted(), []

    class ReadCounter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            reads[-1] += torch.Tag.data_dependent_output in func.tags
            return func(*args, **(kwargs or {}))

    for batch in make_batches():
        reads.append(0)
        with ReadCounter():
            train_model(model, [batch])
    assert reads[0] > 0
    assert reads[1:] == [0, 0, 0]


def train_rank(rank, directory):
    torch.set_num_threads(1)  # OpenMP does not survive a fork.
    torch.distributed.init_process_group("gloo", f"file://{directory}/group", rank=rank, world_size=2)
    model = build_converted()
    train_model(model, [batch[rank::2] for batch in make_batches(4, 4)], nn.parallel.DistributedDataParallel(model))
    torch.save(list(model.parameters()), f"{directory}/{rank}.pt")


def test_ddp_averages_complete_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(train_rank, (tmp_path,), 2, start_method="fork")
    models = build_converted(), build_converted()
    for batch in make_batches(4, 4):
        for rank, model in enumerate(models):
            for inputs in batch[rank::2]:
                model(inputs).sin().mean().backward()
        for a, b in zip(*(model.parameters() for model in models), strict=True):
            a.grad = b.grad = (a.grad + b.grad) / 2
        for model in models:
            torch.optim.SGD(model.parameters(), 0.05).step()
            model.zero_grad()
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), list(models[0].parameters()), **EXACT)
