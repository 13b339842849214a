"""Parsers from a value's text to its type. Each raises ValueError with what it expected."""

import math
import re
from collections.abc import Callable

from ..utils.errors import format_suggestion


def parse_int(text: str) -> int:
    # Scripts that write cfgs often give `steps=4800.0`. Darknet would read `1e3` as 1, so that is rejected.
    match = re.fullmatch(r"([+-]?\d{1,12})(\.0*)?", text)
    if not match:
        raise ValueError("expected an integer.")
    return int(match[1])


def parse_float(text: str) -> float:
    if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text) or math.isinf(float(text)):
        raise ValueError("expected a number such as 0.5.")
    return float(text)


def make_range_parser[Number: (int, float)](
    parse: Callable[[str], Number], low: float, high: float = math.inf
) -> Callable[[str], Number]:
    def parse_value(text: str) -> Number:
        value = parse(text)
        if not low <= value <= high:
            raise ValueError(f"expected {low:,} or more." if value < low else f"expected {high:,} or less.")
        return value

    return parse_value


def parse_positive_float(text: str) -> float:
    if parse_float(text) <= 0:
        raise ValueError("expected a number above 0.")
    return parse_float(text)


def parse_bool(text: str) -> bool:
    return parse_int(text) != 0


def make_list_parser[T](parse: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    return lambda text: tuple(parse(item) for item in text.rstrip(",").split(","))


def make_choice_parser(*choices: str) -> Callable[[str], str]:
    def parse_value(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}.{format_suggestion(text.lower(), choices)}")
        return text.lower()

    return parse_value


parse_positive_int = make_range_parser(parse_int, 1)
MAX_CLASSES = 100_000
parse_class_count = make_range_parser(parse_int, 1, MAX_CLASSES)
parse_non_negative_int = make_range_parser(parse_int, 0)
parse_non_negative_float = make_range_parser(parse_float, 0)
parse_fraction = make_range_parser(parse_float, 0, 1)
