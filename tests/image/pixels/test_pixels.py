"""Decoding against Pillow, and resizing against transformers' processor."""

import io
import random
import struct
import subprocess
import zlib

import numpy as np
import pytest
from pictures import file_of, picture
from PIL import ExifTags, Image, ImageOps
from programs import program

AS_IT_IS = (1, 1, 1 << 26)


@pytest.fixture
def load(tmp_path):
    def run(files, bounds=AS_IT_IS):
        """The pixels of each file, or the text of its error."""
        paths = [tmp_path / str(index) for index in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        done = subprocess.run([program("image_driver"), *map(str, bounds), *paths], capture_output=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, b"")
        return [
            np.fromfile(f"{path}.rgb", np.uint8).reshape(*map(int, line.split()[::-1]), 3)
            if line[0].isdigit()
            else line
            for path, line in zip(paths, done.stdout.decode().splitlines(), strict=True)
        ]

    return run


def shown(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return np.asarray(page)


def sample(mode="RGB"):
    return picture(45, 31, mode=mode)


def png(width, height, depth, colour, rows, interlace=0):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlace),
        b"gAMA": struct.pack(">I", 100_000),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    parts = (struct.pack(">I", len(d)) + k + d + struct.pack(">I", zlib.crc32(k + d)) for k, d in chunks.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def interlaced():
    pixels = np.asarray(sample())
    adam7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    return png(45, 31, 8, 2, [row.tobytes() for y, x, dy, dx in adam7 for row in pixels[y::dy, x::dx]], interlace=1)


FILES = {
    **{f"png-{mode}": file_of(sample(mode)) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")},
    "png-clear-colour": file_of(sample("L"), transparency=sample("L").getpixel((3, 3))),
    "png-16-bits": png(5, 4, 16, 2, [random.Random(y).randbytes(30) for y in range(4)]),
    "png-interlaced": interlaced(),
    **{f"jpeg-{mode}": file_of(sample(mode), "JPEG") for mode in ("RGB", "L", "CMYK")},
    "jpeg-progressive": file_of(sample(), "JPEG", progressive=True, subsampling=0),
    "webp": file_of(sample(), "WEBP"),
    "webp-alpha": file_of(sample("RGBA"), "WEBP"),
    "webp-lossless": file_of(sample("RGBA"), "WEBP", lossless=True),
    "webp-animated": file_of(sample(), "WEBP", save_all=True, append_images=[picture(45, 31, seed=1)]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_has_pillows_pixels(load, name):
    np.testing.assert_array_equal(load([FILES[name]])[0], shown(FILES[name]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_set_upright(load, kind):
    files = []
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif.update({ExifTags.Base.Make: "a camera", ExifTags.Base.Orientation: orientation})
        files.append(file_of(sample(), kind, exif=exif))
    for pixels, file in zip(load(files), files, strict=True):
        np.testing.assert_array_equal(pixels, shown(file))


@pytest.mark.parametrize("limits", [(4096, 65536), (65536, 65536)])
def test_resizing_gives_the_processors_bytes(load, limits):
    from transformers import Qwen2VLImageProcessor

    size = {"shortest_edge": limits[0], "longest_edge": limits[1]}
    # With patches of one pixel, its output is the resized image, a square at a time.
    processor = Qwen2VLImageProcessor(
        size=size, patch_size=1, merge_size=32, temporal_patch_size=1, do_rescale=False, do_normalize=False
    )
    dice = random.Random(0)
    sizes = [(1, 1), (64, 96), (80, 112), (1200, 900), (600, 3), (20, 3999)]
    sizes += [(dice.randint(4, 500), dice.randint(4, 500)) for _ in range(12)]
    images = [picture(*each) for each in sizes]
    for pixels, image in zip(load([file_of(image) for image in images], (32, *limits)), images, strict=True):
        expected = processor(image, return_tensors="np")
        _, height, width = expected["image_grid_thw"][0]
        squares = expected["pixel_values"].reshape(height // 32, width // 32, 32, 32, 3)
        np.testing.assert_array_equal(pixels, squares.swapaxes(1, 2).reshape(height, width, 3))


def test_a_bad_file_is_refused_with_its_fault(load):
    jpeg, scans = FILES["jpeg-RGB"], FILES["jpeg-progressive"]
    size_at, last_scan = jpeg.index(b"\xff\xc0") + 5, scans[scans.rindex(b"\xff\xda") : -2]
    cases = [
        (b"", "not a PNG, JPEG or WebP"),
        (file_of(sample(), "GIF"), "not a PNG, JPEG or WebP"),
        (FILES["png-RGB"][:200], "cut short"),
        (jpeg[:-200], "Premature end"),
        (FILES["webp"][:-100], "damaged WebP"),
        (png(100_000, 100_000, 8, 2, []), "100000 x 100000 pixels"),
        (jpeg[:size_at] + struct.pack(">HH", 60_000, 60_000) + jpeg[size_at + 4 :], "60000 x 60000 pixels"),
        (scans[:-2] + last_scan * 100 + scans[-2:], "scans"),
        (file_of(picture(402, 2)), "at most 200 times"),
    ]
    for error, (_, words) in zip(load([file for file, _ in cases]), cases, strict=True):
        assert words in error


def test_damaged_files_give_pixels_or_an_error(load):
    dice, exif = random.Random(0), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    damaged = []
    for file in [*FILES.values(), file_of(sample(), "JPEG", exif=exif), file_of(sample(), "WEBP", exif=exif)] * 40:
        changed = bytearray(file)
        for _ in range(dice.randint(1, 4)):
            changed[dice.randrange(-40, min(len(file), dice.choice([60, 10_000])))] = dice.randrange(256)
        damaged.append(bytes(changed))
    refused = sum(isinstance(result, str) for result in load(damaged, (32, 1024, 4096)))
    assert 100 < refused < len(damaged) - 100
