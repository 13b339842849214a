"""`cmbn info` on a trained model."""

import pytest
import torch

from cmbn.__main__ import main

from helpers import RECORDED


@pytest.mark.parametrize("name", ["best.pt", "last.pt", "model.onnx"])
def test_info_lists_layers_and_classes(name, capsys):
    stored = torch.load(RECORDED / "format-1/best.pt")
    assert main(["info", "--weights", str(RECORDED / "format-1" / name)]) == 0
    output = capsys.readouterr().out
    assert "BFLOPs" in output
    assert f"2 {stored['names'][2]}" in output
    assert (f"mAP50: {stored['map50']:.3f}" in output) == (name == "best.pt")
    assert ("Saved at iteration" in output) == (name == "last.pt")


def test_info_requires_cfg_or_weights(capsys):
    assert main(["info"]) == 2
    assert "Pass --cfg or --weights" in capsys.readouterr().err
