"""List the layers of a cfg or a trained model, with their shapes, parameters and operations."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..cfg import Config, Node, load_config
from ..cfg.layers import Convolutional, Maxpool
from ..cfg.overrides import override_size
from ..utils import cli
from ..utils.errors import InputError


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    parser.add_argument("--cfg", help="a cfg file, or the name of a built-in one")
    parser.add_argument("--weights", type=Path, help="a checkpoint (.pt), a Darknet .weights file, or an .onnx export")
    cli.add_size_flag(parser)
    return cli.run_command(parser, print_layers, argv)


def print_layers(args: argparse.Namespace) -> int:
    from tabulate import tabulate

    if not (args.cfg or args.weights):
        raise InputError("Pass --cfg or --weights.")
    config, model_lines = describe_model(args.weights, args.cfg) if args.weights else (load_config(args.cfg), [])
    config = override_size(config, args.img_size)
    config.check_heads()
    rows = [
        (
            index,
            node.section.kind,
            describe_layer(index, node),
            node.shape,
            f"{node.parameters:,}",
            format_billions(node.operations),
        )
        for index, node in enumerate(config.nodes)
    ]
    headers = ("", "layer", "", "output", "parameters", "BFLOPs")
    alignments = ("right", "left", "left", *["right"] * 3)
    print(tabulate(rows, headers, disable_numparse=True, colalign=alignments))
    net = config.net
    parameters = sum(node.parameters for node in config.nodes)
    operations = sum(node.operations for node in config.nodes)
    print(
        f"\n{len(rows)} layers, {config.classes} classes, {parameters:,} parameters with the running statistics, "
        f"a .weights file of {20 + 4 * parameters:,} bytes.\n"
        f"{format_billions(operations)} BFLOPs at {net.width}x{net.height}x{net.channels}."
    )
    if net.tile_size:
        print(f"Images are processed in tiles of {net.tile_size[0]}x{net.tile_size[1]} pixels.")
    for line in model_lines:
        print(line)
    return 0


def describe_model(weights: Path, cfg: str | None) -> tuple[Config, list[str]]:
    """Return the config of `weights`, and lines about its training and classes. `cfg` is that of a Darknet file."""
    from ..engine.inference.onnx_graph import read_onnx  # deferred, because these import torch
    from ..models.io.checkpoint import Checkpoint, is_checkpoint, read_checkpoint, read_model

    lines = []
    if weights.suffix.lower() == ".onnx":
        _, config, names = read_onnx(weights)
    else:
        checkpoint = read_checkpoint(weights) if is_checkpoint(weights) else Checkpoint(read_model(weights, cfg))
        config, names = checkpoint.model.network.config, checkpoint.model.names
        lines.append(f"Images seen in training: {checkpoint.model.header.seen:,}.")
        if checkpoint.map50 is not None:
            lines.append(f"Validation mAP50: {checkpoint.map50:.3f}.")
        if checkpoint.training:
            lines.append(
                f"Saved at iteration {checkpoint.training['train_state']['iteration']:,} of {config.net.max_batches:,}."
            )
    return config, [*lines, "Classes:", *(f"{index:5} {name}" for index, name in enumerate(names))]


def format_billions(count: int) -> str:
    return f"{count / 1e9:.3f}"


def describe_layer(index: int, node: Node) -> str:
    parts = [] if node.sources == (index - 1,) else [f"from {','.join(map(str, node.sources))}"]
    if isinstance(layer := node.layer, Convolutional):
        extras = {"groups": layer.groups, "dilation": layer.dilation}
        parts += [f"{layer.size}x{layer.size}/{layer.stride}", *(f"{key} {n}" for key, n in extras.items() if n > 1)]
        parts += [layer.norm or "", layer.activation, "" if node.owner is None else f"shares {node.owner}"]
    elif isinstance(layer, Maxpool):
        parts.append(f"{layer.window}x{layer.window}/{layer.stride}")
    return " ".join(filter(None, parts))
