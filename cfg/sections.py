"""The cfg grammar: text to sections with source locations, and sections to typed settings."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from ..utils.errors import MAX_LISTED_ERRORS, format_suggestion, raise_if_errors

ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}
# Darknet reads these with their capitals only.
DARKNET_CASE = {"b1": "B1", "b2": "B2", "gaussian_yolo": "Gaussian_yolo"}


@dataclass(frozen=True)
class Option:
    key: str
    value: str
    origin: str  # "yolov4.cfg:213"


@dataclass(frozen=True)
class Section:
    kind: str  # "convolutional", "route", "yolo"
    origin: str  # "yolov4.cfg:212"
    options: tuple[Option, ...] = ()

    @cached_property
    def options_by_key(self) -> dict[str, Option]:
        """The options by key. Of a repeated key Darknet takes the first."""
        options: dict[str, Option] = {}
        for option in self.options:
            options.setdefault(option.key, option)
        return options

    def format_error(self, key: str, message: str) -> str:
        """Prefix `message` with the source location of `key`, or of the section if `key` is absent."""
        if option := self.options_by_key.get(key):
            return f"{option.origin}: [{self.kind}] {key}={shorten_value(option.value)}: {message}"
        return f"{self.origin}: [{self.kind}] {message}"

    def override_options(self, **values: object) -> Self:
        """Return a copy in which each key of `values` is set once. None removes a key."""
        options = [o for o in self.options if o.key not in values or o is self.options_by_key[o.key]]
        options += [Option(key, "", self.origin) for key in values if key not in self.options_by_key]
        options = [replace(o, value=format_value(values[o.key])) if o.key in values else o for o in options]
        return replace(self, options=tuple(option for option in options if option.value))

    def format_text(self) -> str:
        return "".join([f"[{self.kind}]\n", *(f"{o.key}={o.value}\n" for o in self.options_by_key.values())])


def shorten_value(value: str) -> str:
    return value if len(value) <= 80 else f"{value[:77]}..."


def format_value(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(format_value, value))
    return "" if value is None else str(value)


def split_sections(text: str, name: str) -> list[Section]:
    """Split the cfg `text` into sections. Source locations use `name` as the file name."""
    headers: list[Section] = []
    options: list[list[Option]] = []
    errors = []
    for line_number, raw_line in enumerate(text.split("\n"), 1):
        line = "".join(raw_line.partition("#")[0].split())
        origin = f"{name}:{line_number}"
        key, equals, value = line.lower().partition("=")
        if key == "anchors":  # One of Darknet's own cfgs has a space in place of a comma.
            value = ",".join(raw_line.partition("#")[0].partition("=")[2].replace(",", " ").split())
        if not line or line.startswith(";"):
            continue
        if line.startswith("[") and line.endswith("]"):
            kind = line[1:-1].lower()
            headers.append(Section((ALIASES | DARKNET_CASE).get(kind, kind), origin))
            options.append([])
        elif not (key and equals and value):
            errors.append(f"{origin}: expected [section] or key=value, not {raw_line.strip()[:40]!r}.")
        elif not headers:
            errors.append(f"{origin}: {key} precedes the first section. A cfg starts with [net].")
        else:
            options[-1].append(Option(DARKNET_CASE.get(key, key), value.rstrip(",") or value, origin))
    raise_if_errors(errors)
    return [
        replace(header, options=tuple(section_options))
        for header, section_options in zip(headers, options, strict=True)
    ]


def declare_key[T](parse: Callable[[str], T], default: Any = MISSING, *, name: str | None = None) -> T:
    """Declare a `Settings` field that `parse` reads from the cfg key `name`. Without `default` it is required."""
    declared: T = field(default=default, metadata={"parse": parse, "name": name})
    return declared


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The typed form of a section. Each `declare_key` field is one cfg key, with Darknet's default."""

    # Keys that change no result.
    IGNORED: ClassVar[frozenset[str]] = frozenset()
    # Darknet keys that are not implemented, each with the value at which it does nothing.
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {}
    # The same, for keys that matter only in training: such a cfg still detects.
    UNTRAINABLE: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def parse_section(cls, section: Section, errors: list[str]) -> Self | None:
        """Return the settings of `section`, or None after appending to `errors`."""
        declared = {declaration.metadata["name"] or declaration.name: declaration for declaration in fields(cls)}
        new_errors = list(find_unsupported_keys(section, cls.UNSUPPORTED, "this key is not supported. Remove it."))
        known = {*declared, *cls.IGNORED, *cls.UNSUPPORTED, *cls.UNTRAINABLE}
        new_errors += [
            section.format_error(name, f"unknown key.{format_suggestion(name, sorted(known)) or ' Remove it.'}")
            for name in [name for name in section.options_by_key if name not in known][:MAX_LISTED_ERRORS]
        ]
        values = {}
        for name, declaration in declared.items():
            if option := section.options_by_key.get(name):
                try:
                    values[declaration.name] = declaration.metadata["parse"](option.value)
                except ValueError as error:
                    new_errors.append(section.format_error(name, str(error)))
            elif declaration.default is MISSING:
                new_errors.append(section.format_error(name, f"needs a line {name}=..."))
        errors += new_errors
        return None if new_errors else cls(**values)


def find_unsupported_keys(section: Section, neutral: Mapping[str, str], message: str) -> Iterator[str]:
    """Yield `message` for each key of `neutral` that `section` sets to a different value."""
    for name, option in section.options_by_key.items():
        if name in neutral and option.value not in (neutral[name], f"{neutral[name]}.0"):
            yield section.format_error(name, message)
