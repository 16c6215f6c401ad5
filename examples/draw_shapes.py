"""Draws pictures of coloured shapes, with a question and its answer for each: python draw_shapes.py FOLDER [COUNT]"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": "#d62728", "green": "#2ca02c", "blue": "#1f5fd4"}
SIDES = {"triangle": 3, "square": 4, "circle": 60}
CELL = 160


def draw(count: int, colour: str, shape: str, chance: random.Random) -> Image.Image:
    """Each shape has a cell of a grid of nine to itself, so that none hides another."""
    picture = Image.new("RGB", (3 * CELL, 3 * CELL), "white")
    for cell in chance.sample(range(9), count):
        x, y = (CELL * (place + chance.uniform(0.4, 0.6)) for place in divmod(cell, 3))
        ImageDraw.Draw(picture).regular_polygon((x, y, chance.uniform(45, 62)), SIDES[shape], fill=COLOURS[colour])
    return picture


def main(folder: Path, pictures: int) -> None:
    chance = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "shapes.jsonl").open("w") as file:
        for number in range(pictures):
            count, colour, shape = chance.randint(1, 3), chance.choice(list(COLOURS)), chance.choice(list(SIDES))
            draw(count, colour, shape, chance).save(folder / f"{number}.png")
            record = {"image": f"{number}.png", "question": "What is drawn?", "answer": f"{count} {colour} {shape}"}
            print(json.dumps(record | {"answer": record["answer"] + "s" * (count > 1)}), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 200)
