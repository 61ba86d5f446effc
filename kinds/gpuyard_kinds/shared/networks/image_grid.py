"""Small images side by side, as one that a report can hold."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_GAP, _WIDTH = 1, 900


def side_by_side(images: NDArray[Any], columns: int, signed: bool) -> dict[str, Any]:
    """Of count x height x width x colours. `signed` ones are scaled about a middle grey. Others are 0 to 1."""
    count, height, width, colours = images.shape
    if signed:
        images = 0.5 + images / (2 * np.abs(images).max(axis=(1, 2, 3), keepdims=True).clip(min=1e-30))
    shades = (255 * (images if colours == 3 else images.mean(axis=3, keepdims=True)).clip(0, 1)).astype(np.uint8)
    columns = min(columns, count)
    sheet = np.zeros((-(-count // columns) * (height + _GAP), columns * (width + _GAP), 4), np.uint8)
    for at, shade in enumerate(shades):
        top, left = at // columns * (height + _GAP), at % columns * (width + _GAP)
        tile = sheet[top : top + height, left : left + width]
        tile[..., :3], tile[..., 3] = shade, 255
    Image.fromarray(sheet).save(file := io.BytesIO(), "PNG")
    zoom = min(10, max(1, _WIDTH // sheet.shape[1]))
    return {"data": base64.b64encode(file.getvalue()).decode(), "width": zoom * sheet.shape[1]}
