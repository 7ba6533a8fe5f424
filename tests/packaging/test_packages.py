"""The tarball and the .deb, unpacked outside the checkout, against transformers' answers."""

import json
import shutil
import subprocess

import pytest
from programs import BUILD, HYBRID, ON_CPU, ROOT, environment

CASES = {case["name"]: case for case in json.loads((HYBRID / "reference.json").read_text())["cases"]}

pytestmark = pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="the .deb needs Debian's dpkg-dev")


def run(*command, cwd="/", **env):
    return subprocess.check_output(command, cwd=cwd, env=environment(env), text=True)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    return {file.suffix: file for file in folder.glob("sluice*")}


@pytest.fixture(scope="module")
def tarball(packages, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("tarball")
    run("tar", "--extract", "--file", packages[".gz"], "--strip-components=1", cwd=prefix)
    return prefix


@pytest.fixture(scope="module")
def deb(packages, tmp_path_factory):
    root = tmp_path_factory.mktemp("deb")
    run("dpkg-deb", "--extract", packages[".deb"], root)
    return root / "usr"


@pytest.mark.parametrize("kind", ["tarball", "deb"])
def test_the_unpacked_program_answers_a_prompt(kind, request):
    case = CASES["capitals_plain"]
    sluice = request.getfixturevalue(kind) / "bin/sluice"
    assert run(sluice, "complete", HYBRID, case["prompt"], "--temperature=0", *ON_CPU) == case["output_text"] + "\n"


def test_the_example_builds_with_cmake_and_with_pkg_config(tarball, tmp_path):
    examples = tarball / "share/doc/sluice/examples"
    run("cmake", "-G", "Ninja", "-S", examples, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={tarball}")
    run("cmake", "--build", tmp_path)
    flags = run("pkg-config", "--cflags", "--libs", "sluice", PKG_CONFIG_PATH=str(tarball / "lib/pkgconfig")).split()
    run("cc", examples / "chat.c", *flags, f"-Wl,-rpath,{tarball}/lib", "-o", tmp_path / "plain")
    case = CASES["sum_thinking"]
    for name in ("chat", "plain"):
        answer = run(tmp_path / name, HYBRID, case["messages"][0]["content"], *ON_CPU)
        assert answer == case["output_text"].splitlines()[-1] + "\n"


def test_nothing_leads_back_to_the_checkout(tarball):
    for file in (*tarball.glob("lib/cmake/Sluice/*"), tarball / "lib/pkgconfig/sluice.pc"):
        assert str(ROOT) not in file.read_text()
    assert "PATH)" not in run("readelf", "--dynamic", tarball / "bin/sluice", tarball / "lib/libsluice.so")


def test_packages_are_small_and_carry_licences_and_dependencies(packages, deb):
    assert all(file.stat().st_size < 60e6 for file in packages.values())
    licences = {file.stem for file in deb.glob("share/doc/sluice/third-party/*") if file.read_bytes()}
    assert licences >= {"boost", "cli11", "fmt", "gcc-runtime", "nlohmann-json", "pcre2", "spdlog", "utf8proc"}
    assert licences >= {"bsd", "edit", "md", "ncurses", "jpeg-turbo", "png", "webp", "zlib"}
    assert licences >= {"yaml-cpp", "xgrammar", "xgrammar-notice", "dlpack", "picojson"}
    assert ("cuda-runtime" in licences) == ("SLUICE_CUDA:BOOL=ON" in (BUILD / "CMakeCache.txt").read_text())
    depends = run("dpkg-deb", "--field", packages[".deb"], "Depends")
    assert all(name in depends for name in ("libc6", "libssl3", "libcurl4", "ca-certificates"))
