import pytest

from cmbn import detect

from helpers import RECORDED


@pytest.fixture
def run_detect():
    """Run `detect.py` with a small recorded model, at a threshold at which it detects something in any image."""
    flags = "--weights", RECORDED / "format-1/best.pt", "--precision", "fp32", "--conf", 0.1
    return lambda *arguments: detect.main(list(map(str, (*flags, *arguments))))
