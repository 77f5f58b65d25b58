"""Draw stand-in photographs for the tutorial: photos/COLOUR_SHAPE/N.jpg, and one more, new.jpg."""

import itertools
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = "red", "green", "blue", "orange"
CORNERS = {"triangle": 3, "square": 4, "disc": 32}
rng = random.Random(0)


def draw(colour: str, shape: str, file: Path) -> None:
    """Save an image of that colour and shape, at a random position, size and angle."""
    wall = Image.frombytes("L", (4, 4), bytes(rng.randint(170, 255) for _ in range(16)))
    image = wall.resize((96, 96), Image.Resampling.BICUBIC).convert("RGB")
    circle = rng.uniform(36, 60), rng.uniform(36, 60), rng.uniform(22, 34)
    ImageDraw.Draw(image).regular_polygon(circle, CORNERS[shape], rng.uniform(0, 360), colour)
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file)


for colour, shape, number in itertools.product(COLOURS, CORNERS, range(60)):
    draw(colour, shape, Path(f"photos/{colour}_{shape}/{number}.jpg"))
draw("blue", "square", Path("new.jpg"))
