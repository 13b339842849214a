"""One XML file per image: Pascal VOC, and the LabelMe XML that differs from it by having polygons."""

from pathlib import Path
from xml.etree.ElementTree import Element

from ...utils.files import MAX_LABEL_FILE_MB
from .annotations import Annotation, PixelBox, parse_class_name, parse_number
from .syntax import locate_errors, read_xml


def read_voc_annotation(file: Path) -> Annotation:
    """Read the XML `file` of one image."""
    root = read_xml(file, "annotation", MAX_LABEL_FILE_MB)
    with locate_errors(file):
        width, height = (
            parse_number(
                (root.findtext(f"size/{tag}") or root.findtext(f"imagesize/{alias}", "")).strip() or 0, f"<{tag}>"
            )
            for tag, alias in (("width", "ncols"), ("height", "nrows"))
        )
        objects = [element for element in root.findall("object") if not read_flag(element, "deleted")]
        return Annotation(file, (width, height), list(map(parse_object, objects)))


def parse_object(element: Element) -> PixelBox:
    name = parse_class_name(element.findtext("name"), "the <name> of an <object>")
    is_difficult = read_flag(element, "difficult")
    if element.find("bndbox") is None and (points := element.findall("polygon/pt")):
        return PixelBox.from_points(name, [(read_number(pt, "x"), read_number(pt, "y")) for pt in points], is_difficult)
    # LabelMe gives the bounding box of a mask in <segm><box>.
    parent = element.find("bndbox" if element.find("segm/box") is None else "segm/box")
    corners = [(read_number(parent, f"x{end}"), read_number(parent, f"y{end}")) for end in ("min", "max")]
    box = PixelBox.from_points(name, corners, is_difficult)
    if corners[0] == corners[1]:  # A click without a drag is no object, and is dropped for having no area.
        return box
    # VOC counts pixels from 1 and includes both ends. Tools that count from 0 write 0 at the border.
    left, top = (value - 1 if value >= 1 else min(value, 0) for value in (box.left, box.top))
    return box._replace(left=left, top=top)


def read_number(parent: Element | None, tag: str) -> float:
    return parse_number("" if parent is None else parent.findtext(tag, ""), f"<{tag}>")


def read_flag(parent: Element, tag: str) -> bool:
    return parent.findtext(tag, "").strip().lower() in ("1", "true")
