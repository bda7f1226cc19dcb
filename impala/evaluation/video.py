"""Turns what an env renders into colour frames, and sends them to a video file or a window."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from impala.config.schema import Config
from impala.envs.base import EnvBatch
from impala.envs.factory import close, make_envs
from impala.envs.isolation import isolated
from impala.envs.spaces import as_array
from impala.errors import Interrupted, RunError, UsageError
from impala.spec import EnvSpec
from impala.system.plugins import require

Frame = NDArray[np.uint8]  # [height, width, 3]
Viewer = Callable[[Frame], None]

_USUAL_FRAME_RATE = 30.0
_CHANNEL_COUNTS = (1, 3, 4)  # Grey, RGB and RGBA.
_UNIT_LIMIT = 2.0  # Floats up to this are on a scale of 0 to 1, which a renderer's highlights can overshoot.
_SIGNED_LIMIT = -0.25  # Floats below this are on a scale of -1 to 1.

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # pygame would print to stdout, which is for results.


class FrameConverter:
    """Converts one env's pictures to RGB bytes, whether they are grey or in colour, channels first or last.

    The range of the values is judged from all the pictures so far, so that a dark one is not brightened.
    """

    def __init__(self) -> None:
        self._darkest = 0.0
        self._brightest = 0.0

    def __call__(self, picture: Any) -> Frame:
        pixels = _channels_last(picture)
        if pixels.dtype != np.uint8:
            pixels = self._to_bytes(pixels)
        if pixels.shape[2] == 1:
            pixels = pixels.repeat(3, axis=2)
        return np.ascontiguousarray(pixels)

    def _to_bytes(self, pixels: NDArray[Any]) -> Frame:
        values = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
        self._darkest = min(self._darkest, float(values.min()))
        self._brightest = max(self._brightest, float(values.max()))
        black, white = self._range(pixels.dtype)
        scaled = (values - black) * (255 / (white - black))
        return scaled.round().clip(0, 255).astype(np.uint8)

    def _range(self, dtype: np.dtype[Any]) -> tuple[int, int]:
        """Return the values that stand for black and for white."""
        if dtype == np.uint16 and self._brightest > 255:
            return 0, 65535
        if self._brightest > _UNIT_LIMIT:
            return 0, 255
        if self._darkest < _SIGNED_LIMIT:
            return -1, 1
        return 0, 1


def _channels_last(picture: Any) -> NDArray[Any]:
    """Return [height, width, 1 or 3]."""
    pixels = as_array(picture)
    if pixels.ndim == 4 and len(pixels):  # A batch of one, or the frames since the last call.
        pixels = pixels[-1]
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNEL_COUNTS:
        pixels = np.moveaxis(pixels, 0, 2)
    is_picture = pixels.ndim == 3 and pixels.shape[2] in _CHANNEL_COUNTS and pixels.size > 0
    if not is_picture or pixels.dtype.kind not in "biuf":
        raise UsageError('the env\'s render() gives no picture; let its factory take render_mode="rgb_array"')
    return pixels[..., :3]


class Camera:
    """Sends the first env's frames to a video file, a window, both or neither. They open at the first frame."""

    def __init__(self, video: Path | None, has_window: bool) -> None:
        if video is not None and video.suffix.lower() != ".mp4":
            raise UsageError(f"a video's name should end in .mp4, not {video.name!r}")
        self.is_on = video is not None or has_window
        self._video = video and video.absolute()  # An env may change the working directory.
        self._has_window = has_window
        self._convert = FrameConverter()
        self._viewers: list[Viewer] = []
        self._opened = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        """Complete the video, or after an error or an early stop, delete it."""
        self._opened.__exit__(*error)

    def shoot(self, envs: EnvBatch) -> None:
        frame = self._convert(_render(envs))
        if not self._viewers:
            self._open(envs.frames_per_second or _USUAL_FRAME_RATE)
        for show in self._viewers:
            show(frame)

    def _open(self, frames_per_second: float) -> None:
        if self._video is not None:
            self._viewers.append(self._opened.enter_context(_video_file(self._video, frames_per_second)))
        if self._has_window:
            self._viewers.append(self._opened.enter_context(_window(frames_per_second)))


def _render(envs: EnvBatch) -> Any:
    """Return the first env's picture, or None if it draws none."""
    try:
        return envs.render()
    except NotImplementedError:
        return None


def check_can_film(config: Config, spec: EnvSpec) -> None:
    """Refuse a run that asks for videos of an env that draws no pictures, before it has trained."""
    require("video", "av", "pygame")
    try:
        envs = make_envs(config, spec, spec.group, seed=0, render=True)
        try:
            with isolated():
                envs.reset()
                FrameConverter()(_render(envs))
        finally:
            close(envs)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot render {config.env!r}: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _video_file(path: Path, frames_per_second: float) -> Iterator[Viewer]:
    """Stream frames to an MP4 file, which gets its name only once it is complete."""
    import av

    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The file is opened here, because FFmpeg would take a name with a colon in it for a URL.
        with partial.open("wb") as file, av.open(file, "w", format="mp4") as container:
            rate = Fraction(frames_per_second).limit_denominator(1000)
            stream = container.add_stream("libx264", rate, {"preset": "veryfast"})
            stream.thread_count = 1
            has_size = False

            def write(frame: Frame) -> None:
                nonlocal has_size
                if not has_size:
                    # The usual pixel format needs even sides.
                    height, width, _ = frame.shape
                    stream.height = height + height % 2
                    stream.width = width + width % 2
                    has_size = True
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))

            yield write
            container.mux(stream.encode())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def _window(frames_per_second: float) -> Iterator[Viewer]:
    """Show frames at the env's own pace. Closing the window stops the command, as Ctrl-C does."""
    import pygame

    with contextlib.suppress(pygame.error):
        pygame.display.init()
    if not pygame.display.get_init() or pygame.display.get_driver() in ("dummy", "offscreen"):
        raise UsageError("there is no display to open a window on; use --video instead")
    pygame.display.set_caption("impala")
    clock = pygame.time.Clock()

    def show(frame: Frame) -> None:
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        screen = pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())
        screen.blit(picture, (0, 0))
        pygame.display.flip()
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise Interrupted(signal.SIGINT)
        clock.tick(frames_per_second)

    try:
        yield show
    finally:
        pygame.display.quit()
