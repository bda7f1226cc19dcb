"""Where an env's colour frames go: to a video file, or to a window."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from impala.config.schema import Config
from impala.envs import factory as envs
from impala.envs.gym import Env
from impala.errors import Interrupted, RunError, UsageError
from impala.system.plugins import require

Show = Callable[[NDArray[np.uint8]], None]

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # It would print to stdout, which is for results.


def frames_a_second(env: Env) -> float:
    return float(env.metadata.get("render_fps") or 30)


def colour_frame(env: Env) -> NDArray[np.uint8]:
    frame: Any = None
    with contextlib.suppress(NotImplementedError):
        frame = env.render()
    if isinstance(env, VectorEnv) and frame is not None:
        frame = frame[0]
    if np.ndim(frame) != 3 or np.shape(frame)[2] < 3:
        raise UsageError('the env draws no colour frames; let its factory take render_mode="rgb_array"')
    return np.asarray(frame)[..., :3].astype(np.uint8)


def check_can_film(config: Config) -> None:
    require("video", "av", "pygame")
    try:
        with contextlib.closing(envs.make_env(config, "rgb_array")) as env:
            env.reset(seed=0)
            colour_frame(env)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot render {config.env!r}: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def video_file(path: Path, rate: float) -> Iterator[Show]:
    """Stream frames to an MP4 file, which gets its name only once it is complete."""
    import av

    if path.suffix.lower() != ".mp4":
        raise UsageError(f"a video's name should end in .mp4, not {path.name!r}")
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Opened here, for FFmpeg would take a name with a colon in it for a URL.
        with partial.open("wb") as file, av.open(file, "w", format="mp4") as container:
            stream = container.add_stream("libx264", Fraction(rate).limit_denominator(1000), {"preset": "veryfast"})
            stream.thread_count = 1
            sized = False

            def write(frame: NDArray[np.uint8]) -> None:
                nonlocal sized
                if not sized:  # The usual pixel format needs even sides.
                    stream.height, stream.width, sized = (len(frame) + 1) & ~1, (len(frame[0]) + 1) & ~1, True
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))

            yield write
            container.mux(stream.encode())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def window(rate: float) -> Iterator[Show]:
    """Show frames at the env's own pace. Closing the window stops the command, as Ctrl-C does."""
    import pygame

    with contextlib.suppress(pygame.error):
        pygame.display.init()
    if not pygame.display.get_init() or pygame.display.get_driver() in ("dummy", "offscreen"):
        raise UsageError("there is no display to open a window on; use --video instead")
    pygame.display.set_caption("impala")
    clock = pygame.time.Clock()

    def show(frame: NDArray[np.uint8]) -> None:
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        (pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())).blit(picture, (0, 0))
        pygame.display.flip()
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise Interrupted(signal.SIGINT)
        clock.tick(rate)

    try:
        yield show
    finally:
        pygame.display.quit()
