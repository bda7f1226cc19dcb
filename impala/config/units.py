"""Counts such as 10M, durations such as 2h, and scores."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, Field

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"
_COUNT = rf"({_NUMBER}) ?([kmbg]?)"
_WITH_THOUSANDS_SEPARATORS = r"\d{1,3}(,\d{3})+"
_DURATION_PART = rf"({_NUMBER}) ?(sec|min|s|m|h|d) ?"

_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MAX_LENGTH = 32  # Longer text is refused before it reaches a regular expression.


def parse_count(value: object) -> int:
    text = str(value).strip().lower().replace("_", "")
    if re.fullmatch(_WITH_THOUSANDS_SEPARATORS, text):
        text = text.replace(",", "")
    match = re.fullmatch(_COUNT, text) if len(text) <= _MAX_LENGTH else None
    if match:
        count = Decimal(match[1]) * _FACTORS[match[2]]
        if count == int(count):
            return int(count)
    raise ValueError("should be a whole number such as 20000, 20k, 2.5M or 2e6")


def parse_duration(value: object) -> float:
    """Return a duration in seconds, which is also the unit of a bare number."""
    text = str(value).strip().lower()
    if len(text) <= _MAX_LENGTH:
        if re.fullmatch(_NUMBER, text):
            return float(text)
        if re.fullmatch(f"({_DURATION_PART})+", text):
            parts = re.findall(_DURATION_PART, text)
            return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise ValueError("should be a time such as 90, 90s, 15m or 1h30m")


def format_count(count: float) -> str:
    for suffix, factor in (("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= 0.9995 * factor:  # From here on, three digits round up to the next unit.
            return f"{count / factor:.3g}{suffix}"
    return f"{count:.0f}"


def format_score(score: float, digits: int = 4) -> str:
    """Round to so many significant digits, but write a large score out in whole, as 10483 and not 1.048e+04."""
    text = f"{score:.{digits}g}"
    if "e+" in text and abs(score) < 1e12:
        return f"{score:.0f}"
    return text


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    if minutes:
        return f"{minutes}m{seconds:02}s"
    return f"{seconds}s"


Count = Annotated[int, BeforeValidator(parse_count), Field(ge=1, le=10**15)]
CountOrZero = Annotated[int, BeforeValidator(parse_count), Field(ge=0, le=10**15)]
Duration = Annotated[float, BeforeValidator(parse_duration), Field(gt=0, le=10**9)]
