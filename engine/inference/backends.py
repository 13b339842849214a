"""Runtimes for the network: torch, ONNX Runtime and OpenVINO. All share the preprocessing and postprocessing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...cfg import Config
from ...models.heads import Head
from ...models.io.checkpoint import Model
from ...models.layers import build_layer
from ...models.prepacked import prepack_weights
from ...utils.boxes import Floats
from ...utils.devices import configure_malloc, select_device
from ...utils.errors import InputError
from ...utils.extras import import_extra
from ...utils.logging import log_message
from .onnx_graph import INPUT

GraphFunction = Callable[[Floats], Sequence[Floats]]  # from a batch of images to the input of each head
CPU = torch.device("cpu")
CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_INSTALL_HINT = 'Uninstall onnxruntime, and run: pip install "onnxruntime-gpu[cuda]"'


class Backend(ABC):
    """A network with the class `names`, at the input size of `config`, that takes tensors on `device`."""

    best_conf: float | None = None  # see `Model`
    batch_size = 1  # A batch of a multiple of this wastes no computation.

    def __init__(
        self, config: Config, names: tuple[str, ...], training_image_hashes: frozenset[int], device: torch.device
    ) -> None:
        self.config = config
        self.names = names
        self.training_image_hashes = training_image_hashes
        self.device = device
        layers = (build_layer(config, index, None) for index in config.heads)
        self.heads = [layer.to(device) for layer in layers if isinstance(layer, Head)]

    @abstractmethod
    def compute_logits(self, images: Tensor) -> list[Tensor]:
        """Return the float32 logits of each head for the preprocessed `images`."""


class TorchBackend(Backend):
    """Runs a fused copy of `model`. `config` is its own, or that with other input settings."""

    def __init__(
        self, model: Model, device: torch.device, precision: torch.dtype, config: Config | None = None
    ) -> None:
        super().__init__(config or model.network.config, model.names, model.training_image_hashes, device)
        self.model = model
        self.best_conf = model.best_conf
        self.set_precision(precision)

    def set_precision(self, precision: torch.dtype) -> None:
        self.precision = precision
        self.network = self.model.network.fuse_conv_bn(precision)
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.device.type == "cpu":
            configure_malloc()
            prepack_weights(self.network, precision)

    def run_network(self, images: Tensor) -> list[Tensor]:
        """Return the logits for `images` without a check that they are finite, which would wait for the device."""
        outputs: list[Tensor] = self.network(images.to(self.precision, memory_format=torch.channels_last))
        return outputs

    def compute_logits(self, images: Tensor) -> list[Tensor]:
        outputs = self.run_network(images)
        if self.precision == torch.float16 and not all(output.isfinite().all() for output in outputs):
            log_message("The network's output is not finite in float16. Falling back to float32.")
            self.set_precision(torch.float32)
            return self.compute_logits(images)
        return outputs


class OnnxBackend(Backend):
    """Runs an ONNX graph that takes exactly `batch_size` images."""

    def __init__(
        self,
        config: Config,
        names: tuple[str, ...],
        training_image_hashes: frozenset[int],
        run_graph: GraphFunction,
        batch_size: int,
    ) -> None:
        super().__init__(config, names, training_image_hashes, CPU)
        self.run_graph = run_graph
        self.batch_size = batch_size

    def compute_logits(self, images: Tensor) -> list[Tensor]:
        count = len(images)
        padded = images[torch.arange(count + -count % self.batch_size).clamp_max(count - 1)]  # repeats the last image
        batches = [self.run_graph(batch.contiguous().numpy()) for batch in padded.split(self.batch_size)]
        features = (torch.cat(list(map(torch.from_numpy, parts)))[:count] for parts in zip(*batches, strict=True))
        return [head(x) for head, x in zip(self.heads, features, strict=True)]


def create_onnxruntime_session(graph: bytes, device: torch.device, use_tf32: bool = False) -> Any:
    """Load the serialized `graph` on `device`, with torch's thread count. `use_tf32` applies to CUDA."""
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Decoding and drawing need the cores too.
    cuda = [(CUDA_PROVIDER, {"device_id": device.index, "use_tf32": int(use_tf32)})] * (device.type == "cuda")
    return runtime.InferenceSession(graph, options, [*cuda, "CPUExecutionProvider"])


def compile_with_onnxruntime(graph: bytes, device: str, precision: str) -> GraphFunction:
    """Load the serialized `graph`. `device` and `precision` are the values of the flags."""
    if precision not in ("auto", "fp32"):
        raise InputError(
            f"precision {precision}: ONNX Runtime uses the precision of the file. For float16, export with --half."
        )
    has_cuda = CUDA_PROVIDER in import_extra("onnxruntime", "onnx").get_available_providers()
    if not has_cuda and device not in ("auto", "cpu"):
        raise InputError(f"device {device}: this ONNX Runtime has no CUDA. {CUDA_INSTALL_HINT}")
    torch_device = select_device(device) if has_cuda else CPU
    session = create_onnxruntime_session(graph, torch_device, use_tf32=precision == "auto")
    # ONNX Runtime falls back to the CPU without an exception, both when it loads the graph and when a run fails.
    session.disable_fallback()
    if torch_device.type == "cuda" and CUDA_PROVIDER not in session.get_providers():
        cause = f"ONNX Runtime could not initialize CUDA. {CUDA_INSTALL_HINT}"
        if device != "auto":
            raise InputError(f"device {device}: {cause}")
        log_message(f"Using the CPU: {cause}")
    return lambda images: session.run(None, {INPUT: images})


def compile_with_openvino(graph: bytes, config: Config, batch_size: int, precision: torch.dtype) -> GraphFunction:
    """Compile the serialized `graph` for the CPU, for `batch_size` images of the size of `config`, in `precision`."""
    core = import_extra("openvino", "openvino").Core()
    model = core.read_model(graph)
    model.reshape([batch_size, config.net.channels, config.net.height, config.net.width])
    type_names = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
    settings = {"INFERENCE_PRECISION_HINT": type_names[precision], "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda images: request.infer(images, share_inputs=True).to_tuple()
