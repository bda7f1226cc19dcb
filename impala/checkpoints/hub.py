"""Models on the Hugging Face Hub: their names, and moving their files."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from impala.checkpoints.container import Damaged, unpack
from impala.errors import RunError, UsageError
from impala.system.plugins import require
from impala.system.redaction import register_secret
from impala.system.text import one_line

POLICY_FILE = "model.safetensors"
CARD_FILE = "README.md"
VIDEO_FILE = "replay.mp4"  # The Hub shows a file of this name as the preview of a reinforcement learning model.

_SCHEME = "hf:"  # A Path has made one slash of the two that follow it.
_NAME = re.compile(r"(?P<repository>[\w.-]{1,96}/[\w.-]{1,96})(?:@(?P<revision>\w[\w.-]{0,199}))?", re.ASCII)
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


class Model(NamedTuple):
    repository: str  # USER/NAME
    revision: str | None = None  # A branch, a tag or a commit.

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.repository}{revision}"


def parse_model(text: str) -> Model:
    """Read USER/NAME, with or without hf:// before it and @REVISION after it."""
    require("hub", "huggingface_hub")
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    name = text.strip().removeprefix(_SCHEME).strip("/")
    match = _NAME.fullmatch(name)
    if match is None:
        raise UsageError(f"{name!r:.200} is not the name of a model on the Hub; write hf://USER/NAME")
    try:
        validate_repo_id(match["repository"])
    except ValueError as error:
        raise UsageError(str(error)) from None
    return Model(match["repository"], match["revision"])


def is_on_hub(path: Path) -> bool:
    return path.parts[:1] == (_SCHEME,)


def local_path(path: Path) -> Path:
    """For hf://USER/NAME, download the model's checkpoint and return the file. Any other path is returned as it is."""
    if not is_on_hub(path):
        return path
    model = parse_model(str(path))
    from huggingface_hub import hf_hub_download

    # The Hub's cache checks only a file's size, so it would keep a garbled download for good.
    for is_second_try in (False, True):
        with _talking_to_hub("download", model):
            file = hf_hub_download(model.repository, POLICY_FILE, revision=model.revision, force_download=is_second_try)
        try:
            unpack(Path(file))
        except Damaged as error:
            problem = error
        else:
            return Path(file)
    raise UsageError(f"{model} is damaged, or was not made by `impala push` ({problem})")


def check_logged_in() -> None:
    from huggingface_hub import get_token

    if get_token() is None:
        raise UsageError(f"uploading needs a token for the Hub; {_LOG_IN}")


def upload(model: Model, files: dict[str, bytes], private: bool) -> str:
    """Create the model if need be, and write its files in one commit. Return the address of its page."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    with _talking_to_hub("upload to", model):
        page = api.create_repo(model.repository, private=private or None, exist_ok=True)
        if private and not api.model_info(model.repository).private:
            raise UsageError(f"{model} exists and is public, so nothing was uploaded; make it private on its page")
        operations: list[CommitOperationAdd | CommitOperationDelete] = []
        operations += [CommitOperationAdd(name, content) for name, content in files.items()]
        if VIDEO_FILE not in files and api.file_exists(model.repository, VIDEO_FILE):
            operations.append(CommitOperationDelete(VIDEO_FILE))  # It shows an earlier policy.
        api.create_commit(model.repository, operations, commit_message="Upload a policy with impala-rl")
    return str(page)


@contextlib.contextmanager
def _talking_to_hub(action: str, model: Model) -> Iterator[None]:
    """Turn the library's errors into ones that name the cause and the remedy."""
    from huggingface_hub import errors, get_token

    token = get_token() or ""
    register_secret(token)
    failed = f"cannot {action} {model}"
    if not token.isascii():
        raise UsageError(f"{failed}: your token has a character that no token has, such as a curly quote; {_LOG_IN}")
    try:
        yield
    except errors.RevisionNotFoundError:
        raise UsageError(f"{failed}: the model has no such revision") from None
    except errors.RemoteEntryNotFoundError:
        raise UsageError(f"{failed}: it has no {POLICY_FILE}, so it was not made by `impala push`") from None
    except UsageError:
        raise
    except Exception as error:  # Those of the library, of its HTTP client and of its storage share no other base.
        if _http_status(error) in (401, 403, 404):  # The Hub does not tell a missing model from one that is private.
            cause = "there is no such model, or your token is wrong or gives no access to it"
            raise UsageError(f"{failed}: {cause}; check the name, and {_LOG_IN}") from None
        raise RunError(f"{failed}: {one_line(error.__cause__ or error)[:300]}; try again") from None


def _http_status(error: BaseException) -> int | None:
    """Return the status of the response that led to an error, which the library may have wrapped in another."""
    for candidate in (error, error.__cause__):
        response = getattr(candidate, "response", None)
        if response is not None:
            return int(response.status_code)
    return None
