"""Made-up images, and their files."""

import base64
import io

import numpy as np
from PIL import Image


def picture(width, height, seed=0, mode="RGB"):
    """Smooth colours under sharp noise, so that a wrong filter or a wrong side up shows."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (4, 4, 4), np.uint8)).resize((width, height))
    values = np.asarray(coarse) + random.integers(-40, 41, (height, width, 4))
    return Image.fromarray(values.clip(0, 255).astype(np.uint8)).convert(mode)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()
