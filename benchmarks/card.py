"""`python -m benchmarks.card` is `python -m benchmarks.gpu`."""

import runpy

runpy.run_module("benchmarks.gpu", run_name="__main__", alter_sys=True)
