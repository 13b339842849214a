"""The device's work in one step: a pass for each mini-batch, and the weight update. Nothing here waits for the device.

Both are functions of their inputs and of tensors at fixed addresses, so each can be replayed as a CUDA graph.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.loader import MiniBatch
from ...models.convolution import WeightCache
from ...models.loss import compute_loss
from ...models.network import Network
from ...models.norm import NormController, Phase
from ...models.norm.accumulators import Plan
from ...models.norm.controller import DevicePlans
from ...models.norm.norm_pass import Kernels
from ...models.recompute import enable_recompute
from ...ops.streams import SideStreams
from ..cuda_graphs import GraphCache
from ..distributed import DistributedContext
from ..optim.ema import ModelEMA
from ..optim.optimizer import Optimizer
from ..optim.parameters import FlatParameters
from .adversarial import perturb_images

SIDE_STREAM_COUNT = 3


class Backend(NamedTuple):
    use_triton: bool = False
    use_graphs: bool = False


class StepSettings(NamedTuple):
    iteration: int
    learning_rate: float
    phase: Phase
    min_fraction: float  # see `PassSize`
    precision: torch.dtype
    loss_scale: float
    recompute: bool
    distributed: DistributedContext


class StepRunner:
    def __init__(self, network: Network, device: torch.device) -> None:
        self.network, self.device = network, device
        self.parameters = FlatParameters(network.parameters())
        self.optimizer = Optimizer(network, device)
        self.ema = ModelEMA(self.parameters, network.config.net)
        self.totals = torch.zeros(5, device=device)  # see `compute_loss`
        # Set by a non-finite step, it makes that step and all that are queued behind it change nothing.
        self.is_rejected = torch.zeros((), dtype=torch.bool, device=device)
        self.frozen_count = -1
        self.target_row_count = 0  # Graphs take targets padded to the most so far, which soon stops growing.
        self.backend = Backend()

    def build_norm_controller(self, states: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Build `norm` for the network's present config, from each layer's `states`. It must precede the first step."""
        config = self.network.config
        layers = {str(index): layer for index, layer in self.network.norm_layers.items()}
        for name, state in states.items():
            layers[name].has_pretrained_statistics = bool(state["has_pretrained_statistics"])
        sizes = {name: config.net.mini_batch * math.prod(config.nodes[int(name)].shape[1:3]) for name in layers}
        vars(self).pop("norm", None)  # so that its buffers are not in memory twice
        self.set_backend(self.backend)  # The graphs point at those buffers.
        self.norm = NormController(layers, config.net.mini_batch, [name for name in sizes if sizes[name] == 1])
        self.norm.load_state_dict(states)

    def set_backend(self, backend: Backend) -> None:
        self.backend = backend
        self.graphs = GraphCache(self.device) if backend.use_graphs else None
        # Without graphs the host is the bottleneck, and switching streams would only add to its work.
        self.kernels = Kernels(backend.use_triton, SideStreams(SIDE_STREAM_COUNT * backend.use_graphs))
        self.weights = self.parameters.data.new_empty(0)

    def release_memory(self) -> None:
        if self.graphs:
            self.graphs.release_graphs()
        torch.cuda.empty_cache()

    def launch_step(self, settings: StepSettings, batch: Sequence[MiniBatch]) -> None:
        """Queue one weight update. It leaves its sums in `totals`, and its gradient in `parameters`."""
        self.prepare_step(settings)
        norm, net, phase = self.norm, self.network.config.net, settings.phase
        key = settings.precision, settings.recompute, self.frozen_count
        # Darknet sums over cells, anchors and heads, then divides by the images. Processes average their gradients.
        delta_scale = -settings.loss_scale * settings.distributed.world_size / net.batch
        if plans := norm.plan_collection(phase, sum(len(images) for images, _ in batch)):
            pixels = torch.cat([images.to(self.device, non_blocking=True) for images, _ in batch])
            self.run_plans(("collection", key), partial(self.collect_statistics, settings), plans, (), pixels)
        has_sampled = False
        for images, targets in batch:
            plans = norm.plan_pass(phase, settings.min_fraction)
            has_sampled |= any(plan.variant.sample_weight for plan in plans)
            function = partial(self.forward_backward, settings)
            self.run_plans(("pass", key), function, plans, (delta_scale,), images, self.pad_targets(targets))
        is_averaging = self.ema.is_averaging(settings.iteration)
        function = partial(self.update_weights, settings, has_sampled, is_averaging)
        # An exchange between processes is not captured.
        update_key = ("update", key, has_sampled, is_averaging) if settings.distributed.world_size == 1 else None
        self.run_plans(update_key, function, norm.plan_update(), (settings.learning_rate, settings.loss_scale))

    def prepare_step(self, settings: StepSettings) -> None:
        network, parameters = self.network, self.parameters
        network.set_iteration(settings.iteration)
        if self.frozen_count != network.frozen_count:
            self.frozen_count = network.frozen_count
            parameters.attach_gradients(network.layers[self.frozen_count :].parameters())
        if (self.weights.dtype, self.weights.shape) != (settings.precision, parameters.data.shape):
            self.build_weight_caches(settings.precision)
        elif self.weights is not parameters.data:
            self.weights.copy_(parameters.data)
        for cache in self.caches.values():
            cache.algorithms.clear()  # An aborted step may have left some.
        parameters.gradient.zero_()
        self.totals.zero_()

    def build_weight_caches(self, precision: torch.dtype) -> None:
        self.release_memory()  # The graphs point at the old weights.
        parameters = self.parameters
        self.weights = parameters.data.to(precision)  # In float32 this is no copy.
        views: dict[Tensor, Tensor] = dict(
            zip(parameters.parameters, parameters.split_views(self.weights), strict=True)
        )
        convs = [layer.conv for layer in self.network.convolutions.values()]
        stream_keys = {conv.weight: index for index, conv in enumerate(convs)}  # Tied layers share a stream.
        self.caches = {
            conv: WeightCache(
                views[conv.weight], parameters.gradients[conv.weight], self.kernels.streams, stream_keys[conv.weight]
            )
            for conv in convs
        }

    def pad_targets(self, targets: Tensor) -> Tensor:
        self.target_row_count = max(self.target_row_count, targets.shape[1])
        missing_count = self.target_row_count - targets.shape[1] if self.graphs else 0
        return F.pad(targets.to(self.device, non_blocking=True), (0, 0, 0, missing_count)) if missing_count else targets

    def run_plans(
        self,
        key: Hashable | None,
        function: Callable[..., None],
        plans: Sequence[Plan],
        scalars: Sequence[float],
        *inputs: Tensor,
    ) -> None:
        """Call `function(plans, *scalars, *inputs)` with every number as a device tensor. Without `key`, eagerly."""
        numbers = [*scalars, *chain.from_iterable(plan.coefficients for plan in plans)]
        values = torch.tensor(numbers, dtype=torch.float32, pin_memory=self.device.type == "cuda")

        def call_function(*tensors: Tensor) -> None:
            stream = iter(tensors[-1].unbind())
            device_scalars = list(islice(stream, len(scalars)))
            device_plans = [(plan.variant, list(islice(stream, len(plan.coefficients)))) for plan in plans]
            try:
                function(device_plans, *device_scalars, *tensors[:-1])
            finally:
                self.kernels.streams.join()

        if self.graphs and key:
            self.graphs.run_function((key, *(plan.variant for plan in plans)), call_function, (*inputs, values))
        else:
            call_function(*(each.to(self.device, non_blocking=True) for each in (*inputs, values)))

    @contextmanager
    def cache_weights(self) -> Iterator[None]:
        try:
            for conv, cache in self.caches.items():
                conv.cache = cache
            yield
        finally:
            for conv in self.caches:
                conv.cache = None

    @torch.no_grad()
    def collect_statistics(self, settings: StepSettings, plans: DevicePlans, pixels: Tensor) -> None:
        with self.cache_weights(), self.norm.run_pass(plans, self.kernels):
            self.network.forward_features((pixels.permute(0, 3, 1, 2) / 255).to(settings.precision))

    def forward_backward(
        self, settings: StepSettings, plans: DevicePlans, delta_scale: Tensor, pixels: Tensor, targets: Tensor
    ) -> None:
        """Add one mini-batch to the gradients and to `totals`."""
        network, net, iteration = self.network, self.network.config.net, settings.iteration
        images = pixels.permute(0, 3, 1, 2) / 255
        with self.cache_weights(), torch.autograd.set_multithreading_enabled(False):
            if net.adversarial_lr and iteration > net.burn_in and torch.rand(()) < 0.5:
                images = perturb_images(
                    network, images, settings.precision, net.adversarial_lr * iteration / net.max_batches
                )
            with self.norm.run_pass(plans, self.kernels):
                with enable_recompute() if settings.recompute else nullcontext():
                    outputs = network(images.to(settings.precision))
                height, width = images.shape[2:]
                deltas, totals = compute_loss(network.heads, outputs, targets, height, width, iteration * net.batch)
                self.totals += totals
                pairs = [pair for pair in zip(outputs, deltas, strict=True) if pair[0].requires_grad]
                torch.autograd.backward([logits for logits, _ in pairs], [delta * delta_scale for _, delta in pairs])

    @torch.no_grad()
    def update_weights(
        self,
        settings: StepSettings,
        has_sampled: bool,
        is_averaging: bool,
        plans: DevicePlans,
        learning_rate: Tensor,
        loss_scale: Tensor,
    ) -> None:
        gradient, streams = self.parameters.gradient, self.kernels.streams
        for cache in self.caches.values():
            cache.flush_gradient()
        self.norm.add_parameter_gradients(plans, streams)
        settings.distributed.all_reduce_mean([gradient])
        settings.distributed.all_reduce_mean([self.totals, *self.norm.running_statistics])
        self.is_rejected |= ~(self.totals[:3].sum() + gradient @ gradient).isfinite()
        self.optimizer.step(
            learning_rate if self.graphs else settings.learning_rate, self.is_rejected, loss_scale, streams
        )
        if is_averaging:
            self.ema.update_parameters(self.is_rejected)
        self.norm.compensate_moments(plans, streams)
        self.norm.commit_state(self.is_rejected, with_covariances=has_sampled)
