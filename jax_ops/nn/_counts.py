"""The check of the models' sizes and settings."""

import numbers
from typing import Any


def check_integer(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, expected a static integer of at least {least}")
    return int(value)
