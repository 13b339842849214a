"""Optional libraries."""

import os
import sys
from importlib import import_module
from typing import Any

from .errors import InputError


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise an InputError with the command that installs the optional dependency `extra`."""
    # Both runtimes start their telemetry on import, so it must be disabled first.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if module == "openvino":
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        packages = {"onnx": "onnx onnxruntime", "openvino": "onnx openvino"}[extra]
        raise InputError(f"This needs cmbn's extra [{extra}]. Install it with: pip install {packages}") from error
