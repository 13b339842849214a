"""Selection of an installed font with the glyphs of a class name."""

from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from .logging import log_message


@cache
def get_code_points(path: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(path).get_charmap())
    except (OSError, RuntimeError):
        return frozenset()


@cache
def find_font(text: str) -> tuple[str, str]:
    """Return `text` and the path of a font for it. Characters without a glyph are escaped, as in `\\u9c7c`."""
    default_path = str(font_manager.findfont("DejaVu Sans"))
    code_points = set(map(ord, text))
    if code_points <= get_code_points(default_path):
        return text, default_path
    for path in sorted(font_manager.findSystemFonts(), key=lambda path: (len(path), path)):  # Regular styles first.
        if code_points <= get_code_points(path) and "lastresort" not in path.lower():
            return text, path
    log_message(f"No installed font has all the glyphs of {text}. To draw them, install one, such as Noto Sans.")
    return "".join(
        c if ord(c) in get_code_points(default_path) else c.encode("unicode_escape").decode() for c in text
    ), default_path


def get_text_properties(text: str, size: float) -> dict[str, object]:
    """Return matplotlib properties that draw `text` verbatim at the font `size`: `$x$` is not parsed as math."""
    drawable_text, path = find_font(text)
    return {
        "text": drawable_text,
        "fontproperties": font_manager.FontProperties(fname=path, size=size),
        "parse_math": False,
    }
