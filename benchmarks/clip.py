"""Turns a stretch of a video into the README's clip.

impala eval runs/pong --video pong.mp4
python benchmarks/clip.py pong.mp4 docs/pong.gif
"""

import itertools
import sys

import av

FIRST_FRAME = 450
FRAMES = 240


def main(video: str, clip: str) -> None:
    with av.open(video) as container:
        stretch = itertools.islice(container.decode(video=0), FIRST_FRAME, FIRST_FRAME + FRAMES)
        pictures = [frame.to_image().reduce(2) for frame in stretch]
    palette = pictures[0].quantize(8, method=1)  # Few colours also clear away the video's noise.
    first, *rest = (picture.quantize(palette=palette, dither=0) for picture in pictures)
    first.save(clip, save_all=True, append_images=rest, duration=50, loop=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
