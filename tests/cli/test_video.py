"""`sluice video`, on made-up weights."""

import os
import re
import shutil
import signal
import subprocess

import pytest
from pictures import file_of, picture
from programs import DENSE, environment, program, refusal, sluice
from videos import MINIMAX, NEEDS_FFMPEG, WITH_DUMMY_WEIGHTS, check_clip

pytestmark = NEEDS_FFMPEG
SMALL = ["video", MINIMAX, "Rain", *WITH_DUMMY_WEIGHTS, "--size=64x32", "--seconds=4", "--num-inference-steps=3"]


@pytest.fixture
def older(tmp_path):
    """A file that the test's jobs must neither change nor leave anything beside."""
    file = tmp_path / "out/older.mp4"
    file.parent.mkdir()
    file.write_text("older")
    yield file
    assert list(file.parent.iterdir()) == [file]
    assert file.read_text() == "older"


def path_with_ffmpeg(folder, script):
    (folder / "ffmpeg").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "ffmpeg").chmod(0o755)
    return {"PATH": str(folder)}


def test_MiniMax_clip_has_its_frames_and_sound_of_the_same_length(tmp_path):
    out = tmp_path / "-a $(b) 'c'; d:e.MP4"
    out.write_text("older")
    log = sluice(*SMALL, "-o", out).stderr
    check_clip(out, 64, 32, 107)
    assert list(tmp_path.iterdir()) == [out]
    assert re.search(r"\d+%, denoising 1/\d, \d+:\d\d left", log)

    seed = re.search(r"--seed (\d+)", log)[1]
    sluice(*SMALL, "-o", tmp_path / "again.mp4", "--seed", seed)
    assert (tmp_path / "again.mp4").read_bytes() == out.read_bytes()


def test_MiniMax_first_and_last_frames_each_steer_the_clip(tmp_path):
    image, out = tmp_path / "image.jpg", tmp_path / "out.mp4"
    image.write_bytes(file_of(picture(90, 50), "JPEG"))
    clips = set()
    for frames in [], ["--first-frame", image], ["--last-frame", image]:
        sluice(*SMALL, "--seed=1", "-o", out, *frames)
        clips.add(out.read_bytes())
    assert len(clips) == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--size=50x50"], "multiples of"),
        (["--size=big"], "--size must be like 1344x768"),
        (["--aspect-ratio=9:1"], "1:4 to 4:1"),
        (["--seconds=15.1"], "4 to 15"),
        (["--first-frame", __file__], "--first-frame cannot be used as an image"),
        (["--last-frame=missing.png"], "missing.png"),
        (["-o", "missing/out.mp4"], "cannot write missing/out.mp4"),
        (["-o", "out.webm"], "must end in .mp4"),
    ],
)
def test_MiniMax_refuses_by_name_before_any_work(older, flags, words):
    log = sluice(*SMALL, "-o", older, *flags, status=1).stderr
    assert words in log
    assert "Making" not in log


def test_MiniMax_and_language_models_are_told_apart(older):
    assert "not a video model" in refusal("video", DENSE, "Rain", "-o", older)
    assert "use `sluice video`" in refusal("chat", MINIMAX)
    assert "for video models" in refusal("serve", DENSE, "--port=0", "--transformer=other.gguf")
    assert "-o out.mp4" in refusal(*SMALL)


def test_MiniMax_without_a_usable_ffmpeg_stops_before_it_looks_for_the_model(older, tmp_path):
    unknown = ["video", "no/such-model", "Rain", "-o", older]
    assert "apt install ffmpeg" in refusal(*unknown, env={"PATH": str(tmp_path)})
    assert "apt install ffmpeg" in refusal("serve", MINIMAX, "--port=0", env={"PATH": str(tmp_path)})
    lacking = path_with_ffmpeg(tmp_path, "echo \"Unknown encoder 'libx264'\" >&2; exit 1")
    assert "Unknown encoder 'libx264'" in refusal(*unknown, env=lacking)


def test_MiniMax_job_whose_ffmpeg_dies_keeps_the_older_file(older, tmp_path):
    script = f'case "$*" in *64x32*) echo partial; kill -9 $$;; esac; exec {shutil.which("ffmpeg")} "$@"'
    assert "signal 9" in refusal(*SMALL, "-o", older, env=path_with_ffmpeg(tmp_path, script))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_MiniMax_job_that_is_interrupted_keeps_the_older_file(older, how):
    command = [program("sluice"), *SMALL, "--size=128x128", "--num-inference-steps=200", "-o", older]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, start_new_session=True) as job:
        assert any(b"denoising" in line for line in job.stderr)
        os.killpg(job.pid, how)
        assert job.wait(timeout=60) == -how
