"""Choosing the device and the precision, with old GPUs in mind."""

import ctypes
import platform
import re
import shutil

import torch
import torch.nn.functional as F

from .errors import InputError
from .logging import log_message

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
INSTALL_URL = "https://pytorch.org/get-started/locally/"
OLD_GPU_INSTALL_COMMAND = (
    'pip install --force-reinstall "torch<2.15" --index-url https://download.pytorch.org/whl/cu126'
)


def select_device(name: str = "auto") -> torch.device:
    """`auto` is the first GPU if there is one. `name` can also be `cpu`, `cuda`, `cuda:1` or just `1`."""
    match = re.fullmatch(r"auto|cpu|cuda|(?:cuda:)?(\d{1,3})", name)
    if not match:
        raise InputError(f"device {name}: expected auto, cpu, cuda or a GPU's number.")
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if name != "auto":
            raise InputError(f"device {name}: {explain_cuda_unavailable()} Or use --device cpu.")
        if shutil.which("nvidia-smi"):
            log_message(f"Using the CPU, though an NVIDIA driver is installed: {explain_cuda_unavailable()}")
        return torch.device("cpu")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"device {name}: the GPUs here are numbered 0 to {count - 1}.")
    device = torch.device("cuda", index)
    check_cuda_device(device)
    torch.backends.cudnn.allow_tf32 = False  # From Ampere on, float32 convolutions would round to 10 bits.
    return device


def explain_cuda_unavailable() -> str:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build from {INSTALL_URL}."
    return (
        f"torch {torch.__version__} finds no GPU whose driver supports CUDA {torch.version.cuda}. "
        f"Update the driver, or install a torch built for an older CUDA from {INSTALL_URL}."
    )


def check_cuda_device(device: torch.device) -> None:
    """Torch reports `device` as available even when it has no kernels for it, so run one."""
    try:
        ones = torch.ones(1, 1, 3, 3, device=device)
        F.conv2d(ones, ones).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        capability = torch.cuda.get_device_capability(device)
        # Builds for CUDA 12.8 and later leave out Maxwell and Pascal, and those for 13 leave out Volta.
        fix = f"Install the build for the newest CUDA of torch from {INSTALL_URL}"
        if "out of memory" in cause:
            fix = "Free some of its memory"
        elif capability < (7, 5):
            fix = f"Install the CUDA 12.6 build of torch: {OLD_GPU_INSTALL_COMMAND}"
        raise InputError(
            f"torch {torch.__version__} cannot drive the {torch.cuda.get_device_name(device)} (compute "
            f"capability {capability[0]}.{capability[1]}): {cause}\n{fix}, or use --device cpu."
        ) from error


def select_precision(name: str, device: torch.device) -> torch.dtype:
    """`auto` is the fastest dtype that the hardware computes natively, never an emulated one."""
    if name in PRECISIONS:
        return PRECISIONS[name]
    if name != "auto":
        raise InputError(f"precision {name}: expected auto, {', '.join(PRECISIONS)}.")
    if device.type == "cuda":
        # Before Volta, half precision is no faster than float32, and on GeForce GPUs far slower.
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    features = torch.cpu.get_capabilities()
    # Intel's AVX-512 does fewer bfloat16 products in a cycle than float32 ones.
    is_fast = features.get("amx_bf16") or (features.get("avx512_bf16") and "Intel" not in features["cpu_name"])
    return torch.bfloat16 if is_fast else torch.float32


def describe_device(device: torch.device, precision: torch.dtype) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"the {name} in {str(precision).removeprefix('torch.')}"


def init_training_device(name: str) -> torch.device:
    """It also changes settings of the whole process, for speed. Call it before torch starts its threads."""
    if (device := select_device(name)).type == "cuda":
        torch.cuda.set_device(device)  # or streams, graphs and pinned memory would start on the first GPU
        torch.backends.cudnn.benchmark = True
        # Past what is free, Windows would swap to the host's memory, at a tenth of the speed, instead of failing.
        free, total = torch.cuda.mem_get_info(device)
        torch.cuda.set_per_process_memory_fraction(0.95 * (free + torch.cuda.memory_reserved(device)) / total, device)
    else:
        torch.set_flush_denormal(True)  # Many CPUs are slow on those. Threads that start later inherit this.
        configure_malloc(any_block_size=True)
    return device


def configure_malloc(any_block_size: bool = False) -> None:
    """Have glibc reuse blocks of up to 32 MB. Left alone, it returns them, and each pass faults their pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(*((M_MMAP_MAX, 0) if any_block_size else (M_MMAP_THRESHOLD, 32 << 20)))
