"""Tells from an env argument's name, or from names within its text, whether its value is a secret.

A secret that is taken for harmless would be published with every checkpoint, while a harmless value that is taken for
a secret only has to be given again. So a name in doubt counts as a secret.
"""

import contextlib
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # Splits apiKey, APIKey, API_KEY and api-key2 alike.

# These are matched in the name's words, in lower case and joined by spaces.
_CERTAIN = re.compile(
    r"pass ?(word|phrase|code)|passwd|pwd\b|secret(?!ar)|credential|\bcreds\b|authori[sz]ation|\bbearer\b|\bjwt\b"
    r"|(api|access|auth|private|session|refresh|licen[cs]e|signing|encryption|ssh) ?(key|token)"
)
_LIKELY = re.compile(r"(key|token)\b|\b(o?auth|cookie)\b|\b(pass|pw)$")

_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
# A name with its value, as in a URL's query, a connection string, a command line, an HTTP header or JSON.
_NAMED_VALUE = re.compile(r"""(?<![\w-])(?=([\w-]+)["']?\s*(?:=|:\s|:(?=["']))\s*["']?([^\s&;,"']+))""")

_ORDINARY_WORDS = {"donkey", "hockey", "hotkey", "jockey", "monkey", "turkey", "turnkey", "whiskey"}
# A name that ends in one of these describes a secret and does not hold it, as in api_key_file.
_DESCRIPTIONS = {"count", "dim", "dir", "file", "len", "length", "limit", "name", "path", "size", "type"}
# Beside one of these, a key indexes a dict or opens a door in a game, and a token is a piece of text.
_ENV_WORDS = {
    *("action", "dict", "goal", "image", "info", "mask", "obs", "observation", "pixel", "reward", "sort", "state"),
    *("color", "colour", "door", "pos", "position", "max", "min", "num", "per"),
    *("bos", "eos", "pad", "sep", "stop", "unk"),
}


def is_secret(name: str, value: object) -> bool:
    """Say whether the argument `name` holds a secret, given that its value is `value`."""
    if isinstance(value, bool):
        return False
    words = [word.lower() for word in _WORD.findall(name)]
    words = [word for word in words if word not in _ORDINARY_WORDS]
    if not words or words[-1] in _DESCRIPTIONS:
        return False
    # The second spelling finds the words in a name whose case is arbitrary, such as PassWord or sEcReT.
    if _CERTAIN.search(" ".join(words)) or _CERTAIN.search(name.lower()):
        return True
    if _is_env_term(words) or isinstance(value, float):
        return False
    if isinstance(value, int):  # As in key_row=3. A number is only taken for the key itself.
        words = words[-1:]
    return bool(_LIKELY.search(" ".join(words))) or name.lower() in ("key", "token")


def secrets_within(text: str) -> list[str]:
    """Return the secrets that a longer text holds, such as the key in `https://host/?api_key=abc`."""
    secrets = [value for name, value in _NAMED_VALUE.findall(text) if is_secret(name, _number_or_text(value))]
    return secrets + _URL_WITH_PASSWORD.findall(text)


def _is_env_term(words: list[str]) -> bool:
    """`pad_token` is a piece of text, but `reward_model_token` opens a service, so only a token's neighbours count."""
    if "token" in words:
        position = words.index("token")
        words = words[max(0, position - 1) : position + 2]
    return bool(_ENV_WORDS.intersection(words))


def _number_or_text(text: str) -> object:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    if text.lower() in ("true", "false"):
        return True
    return text
