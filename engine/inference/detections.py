"""The detections of one image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...utils.boxes import Floats
from ...utils.drawing import draw_detections
from ...utils.errors import InputError, format_suggestion
from ...utils.images import Image
from .preprocess import ImageInput, to_array

Classes = Iterable[str | int] | str | int | None  # names or indices. None selects all.


def find_class_ids(classes: Classes, class_names: Sequence[str]) -> list[int]:
    """Return the indices in `class_names` of `classes`. A string of digits is an index unless it is a name."""
    if classes is None:
        return list(range(len(class_names)))
    class_ids = []
    for item in classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]:
        if item in class_names:
            class_ids += [index for index, name in enumerate(class_names) if name == item]
        elif str(item).isdecimal() and int(item) < len(class_names):
            class_ids.append(int(item))
        else:
            hint = format_suggestion(str(item), class_names) or " `cmbn info --weights FILE` lists its classes."
            raise InputError(f"The model has no class {item!r}.{hint}")
    return class_ids


def filter_classes(rows: Floats, class_ids: Sequence[int]) -> Floats:
    """Return the `rows` of xyxy, score and class whose class is in `class_ids`."""
    return rows[np.isin(rows[:, 5], class_ids)]


class Detection(NamedTuple):
    name: str
    score: float
    xyxy: tuple[float, float, float, float]
    class_id: int


@dataclass(frozen=True, eq=False)
class Detections:
    """One row per box and class, by descending score: a box that scores for two classes has two rows.

    Filter as in `detections[detections.scores > 0.5]` or `detections.only("cat")`, and iterate for Python values.
    As in Darknet, boxes may extend past the image border.
    """

    xyxy: Tensor  # (N, 4) corners, in pixels of the source image
    scores: Tensor  # (N,) objectness times class probability
    classes: Tensor  # (N,) int64 indices into `class_names`
    class_names: tuple[str, ...]

    @classmethod
    def from_rows(cls, rows: Floats, image: Image, class_names: tuple[str, ...]) -> "Detections":
        """Convert `rows` of xyxy in fractions of `image`, score and index into `class_names`."""
        table = torch.from_numpy(rows)
        return cls(table[:, :4] * torch.tensor(image.shape[1::-1] * 2), table[:, 4], table[:, 5].long(), class_names)

    @property
    def names(self) -> list[str]:
        """The class name of each row."""
        return [self.class_names[class_id] for class_id in self.classes.tolist()]

    def only(self, *names: str) -> "Detections":
        """Return the rows whose class is one of `names`."""
        return self[torch.isin(self.classes, torch.tensor(find_class_ids(names, self.class_names), dtype=torch.long))]

    def draw(self, image: ImageInput, hide_labels: bool = False) -> Image:
        """Return the source `image` as a new BGR array with the boxes, and unless `hide_labels` their captions."""
        image = to_array(image)
        rows = torch.column_stack((self.xyxy / torch.tensor(image.shape[1::-1] * 2), self.scores, self.classes))
        return draw_detections(image, rows.numpy(), self.class_names, hide_labels=hide_labels)

    def crop(self, image: ImageInput) -> list[Image]:
        """Return, for each row, a BGR view of the pixels of the source `image` in its box. It may be empty."""
        image = to_array(image)
        boxes = self.xyxy.round().clamp_min(0).long().tolist()
        return [image[top:bottom, left:right] for left, top, right, bottom in boxes]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, keep: Tensor | slice | int) -> "Detections":
        rows = [keep] if isinstance(keep, int) else keep
        xyxy, scores, classes = self.xyxy[rows].view(-1, 4), self.scores[rows].view(-1), self.classes[rows].view(-1)
        return replace(self, xyxy=xyxy, scores=scores, classes=classes)

    def __iter__(self) -> Iterator[Detection]:
        return map(Detection, self.names, self.scores.tolist(), map(tuple, self.xyxy.tolist()), self.classes.tolist())

    def __repr__(self) -> str:
        return f"Detections({', '.join(f'{detection.name} {detection.score:.2f}' for detection in self)})"
