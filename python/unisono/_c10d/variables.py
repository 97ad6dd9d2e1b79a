"""Parses environment variables as the extension does, without loading it."""

import os

_TRUE_VALUES = ("1", "true", "yes", "on")
_FALSE_VALUES = ("", "0", "false", "no", "off")


def parse_boolean(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value not in _TRUE_VALUES + _FALSE_VALUES:
        raise ValueError(f"{name} is {value!r}, but must be 1 or 0")
    return value in _TRUE_VALUES


def parse_optional_boolean(name: str) -> bool | None:
    """Returns None if the variable is unset or empty."""
    return parse_boolean(name) if os.environ.get(name, "").strip() else None
