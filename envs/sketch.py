"""Frames for the families that have no simulator to draw them."""

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 320, 240


class Sketch:
    """The origin is in the middle, y is up, and the top edge is at `reach`."""

    def __init__(self, reach: float) -> None:
        self.image = Image.new("RGB", (WIDTH, HEIGHT), "white")
        self.pen, self.scale = ImageDraw.Draw(self.image), HEIGHT / 2 / reach

    def line(self, start: ArrayLike, end: ArrayLike, colour: str) -> None:
        self.pen.line([*self._pixel(start), *self._pixel(end)], colour, width=4)

    def dot(self, place: ArrayLike, pixels: float, colour: str) -> None:
        centre = self._pixel(place)
        self.pen.ellipse([*(centre - pixels), *(centre + pixels)], colour)

    def frame(self) -> np.ndarray:
        return np.array(self.image)

    def _pixel(self, place: ArrayLike) -> np.ndarray:
        return np.multiply(place, (self.scale, -self.scale)) + np.array((WIDTH, HEIGHT)) / 2
