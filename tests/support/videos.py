"""The tiny video model, and what FFmpeg finds in its files."""

import json
import shutil
import subprocess

import pytest
from programs import CHECKPOINTS, ON_CPU

MINIMAX = CHECKPOINTS / "minimax-h3"
WITH_DUMMY_WEIGHTS = [*ON_CPU, "--load-format", "dummy"]
NEEDS_FFMPEG = pytest.mark.skipif(not shutil.which("ffprobe"), reason="FFmpeg is not installed")


def check_clip(file, width, height, frames):
    """H.264 at 24 frames a second, and stereo AAC of the same length."""
    command = ["ffprobe", "-v", "error", "-count_frames", "-show_streams", "-of", "json", file]
    video, audio = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["streams"]
    assert (video["codec_name"], video["pix_fmt"], video["avg_frame_rate"]) == ("h264", "yuv420p", "24/1")
    assert (video["width"], video["height"], int(video["nb_read_frames"])) == (width, height, frames)
    assert (audio["codec_name"], audio["channels"]) == ("aac", 2)
    for stream in video, audio:
        assert float(stream["duration"]) == pytest.approx(frames / 24, abs=0.002)
