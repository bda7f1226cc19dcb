"""Counts such as 10M and durations such as 2h."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, Field

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"
_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MAX_LENGTH = 32


def parse_count(value: object) -> int:
    text = str(value).strip().lower().replace("_", "")
    if re.fullmatch(r"\d{1,3}(,\d{3})+", text):
        text = text.replace(",", "")
    match = re.fullmatch(rf"({_NUMBER}) ?([kmbg]?)", text) if len(text) <= _MAX_LENGTH else None
    if match is None or (count := Decimal(match[1]) * _FACTORS[match[2]]) != int(count):
        raise ValueError("should be a whole number such as 20000, 20k, 2.5M or 2e6")
    return int(count)


def parse_duration(value: object) -> float:
    text = str(value).strip().lower()
    part = rf"({_NUMBER}) ?(sec|min|s|m|h|d) ?"
    if len(text) <= _MAX_LENGTH and re.fullmatch(rf"{_NUMBER}|({part})+", text):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text) or [(text, "")])
    raise ValueError("should be a time such as 90, 90s, 15m or 1h30m")


def format_count(count: float) -> str:
    for suffix, factor in (("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= 0.9995 * factor:
            return f"{count / factor:.3g}{suffix}"
    return f"{count:.0f}"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


Count = Annotated[int, BeforeValidator(parse_count), Field(ge=1, le=10**15)]
Duration = Annotated[float, BeforeValidator(parse_duration), Field(gt=0, le=10**9)]
