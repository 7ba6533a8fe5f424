"""The README's way, from a clone: what is committed must be all that a build needs."""

import json
import shutil
import subprocess

import pytest
from programs import BUILD, HYBRID, ON_CPU, ROOT, environment


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="these sources are not a git repository")
@pytest.mark.skipif(BUILD != ROOT / "build/release", reason="only the default build leaves its objects in ccache")
def test_a_build_from_a_git_url_answers_a_prompt(tmp_path):
    clone = tmp_path / "sluice"
    subprocess.run(["git", "clone", "--quiet", "--depth=1", ROOT.as_uri(), clone], check=True)
    shutil.copytree(ROOT / "build/downloads", clone / "build/downloads")
    cases = json.loads((HYBRID / "reference.json").read_text())["cases"]
    case = next(case for case in cases if case["name"] == "capitals_plain")
    model = clone / HYBRID.relative_to(ROOT)
    command = [clone / "scripts/run", "complete", model, case["prompt"], "--temperature=0", *ON_CPU]
    env = environment({"SLUICE_BUILD": "build/release"})
    assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True) == case["output_text"] + "\n"
