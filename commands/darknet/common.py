"""Loading the detector for the subcommands that run a trained network."""

from argparse import Namespace
from dataclasses import replace

from ...data.reader import read_dataset_index
from ...engine.inference.detector import Detector, select_detection_precision
from ...models.io.checkpoint import read_model
from ...models.io.class_matching import is_placeholder, match_classes
from ...utils.devices import select_device
from ...utils.errors import InputError


def open_detector(args: Namespace, keep_model_names: bool = False) -> Detector:
    """Load `args.weights` with `args.cfg`, and the class names of `args.data` in the model's order.

    If the model has other names, they are replaced by index, unless `keep_model_names` is set.
    """
    names = read_dataset_index(args.data).names
    model = read_model(args.weights, args.cfg, check_names=False)
    class_map = match_classes(model.names, names)
    if keep_model_names and not is_placeholder(model.names):
        names = model.names
    elif len(names) != len(model.names):
        raise InputError(f"{args.data}: has {len(names)} class names, but {args.cfg} has classes={len(model.names)}.")
    elif len(class_map) == len(names):
        names = tuple(names[index] for index in sorted(class_map, key=class_map.__getitem__))
    device = select_device(args.device)
    precision = select_detection_precision(args.precision, device, model.network.config)
    detector = Detector(replace(model, names=names), device, precision)
    detector.preprocessor.letter_box |= args.letter_box
    return detector
