"""Builds of photo-sized JPEGs for SmolVLM, against running its processor with `datasets.map`."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import measure
from tests.images.vision import SMOLVLM
from tests.support import SFT

_PEER_IMAGES, _DRAWN = 200, 40


def _photos(folder: Path, count: int) -> int:
    """Of 2 to 12 megapixels, with the smooth areas and the grain of photos. Gives their size in bytes.

    Only a few are drawn. The others are those with another comment, which makes each a file of its own to decode.
    """
    folder.mkdir()
    chance, drawn = np.random.default_rng(0), []
    for number in range(_DRAWN):
        width = int(chance.integers(1600, 4033))
        size = (width, width * 3 // 4)[:: 1 if number % 3 else -1]
        smooth = Image.fromarray(chance.integers(0, 256, (24, 32, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
        grain = Image.effect_noise(size, 48).convert("RGB")
        Image.blend(smooth, grain, 0.12).save(folder / "drawn.jpg", quality=85)
        drawn.append((folder / "drawn.jpg").read_bytes())
    with (folder / "chat.jsonl").open("w") as file:
        for number in range(count):
            data = drawn[number % _DRAWN]
            (folder / f"{number}.jpg").write_bytes(data[:2] + b"\xff\xfe\0\x0a%08d" % number + data[2:])
            turns = [
                {"from": "human", "value": "<image>\nDescribe this."},
                {"from": "gpt", "value": f"Photo {number}."},
            ]
            print(json.dumps({"image": f"{number}.jpg", "conversations": turns}), file=file)
    return sum((folder / f"{number}.jpg").stat().st_size for number in range(count))


def run(folder: Path, count: int, with_peer: bool) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, out = Path(scratch, "photos", "chat.jsonl"), Path(scratch, "out")
        size = _photos(source.parent, count)
        measure(*SFT, "preview", source, "--tokenizer", SMOLVLM, "--rows", 1)
        ours = measure(*SFT, "prepare", source, "--tokenizer", SMOLVLM, "--out", out, "--direct")
        stored = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
        yield f"{count:,} photos of {size / count / 1e6:.2f} MB: {ours}, and {stored / size:.3f} times their size"
        if with_peer:
            peer = measure(sys.executable, "-m", "benchmarks.peer_images", source, scratch, SMOLVLM, _PEER_IMAGES)
            share = ours.seconds / count / (peer.seconds / _PEER_IMAGES)
            yield f"  datasets.map on {_PEER_IMAGES}: {peer}. sft takes {share:.3f} of its time an image"
