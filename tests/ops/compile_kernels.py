"""Compile the kernels for the compute capability in `sys.argv[1]`, with no GPU, and print how many cubins that gave."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from cmbn.ops import triton_kernels
from cmbn.ops.norm_act import Mode


class MockDriver:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_kernel(self, *args, run=triton.JITFunction.run, **options):
    cubins.add(run(self, *args, **options | {"warmup": True}).asm["cubin"])


cubins = set()
triton.runtime.driver.set_active(MockDriver())
triton.JITFunction.run = compile_kernel
vector, matrix, fraction = torch.ones(64), torch.ones(5, 64), torch.ones(())
for dtype, activation in ((torch.float32, "swish"), (torch.float16, "leaky"), (torch.bfloat16, "mish")):
    x, options = torch.ones(1, 64, 4, 4, dtype=dtype), (Mode.MERGED, activation)
    triton_kernels.norm_act(x, *[vector] * 6, fraction, matrix, *options, 0.1, 1e-5)
    triton_kernels.norm_act_backward(x, x, None, vector, vector, matrix, matrix, fraction, matrix, *options, 1e-5)
    triton_kernels.add_mean_patch(x, vector, (3, 3), (2, 2), (1, 1), (1, 1))
print(len(cubins))
