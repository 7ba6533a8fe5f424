"""locate_model against a mock hub, with huggingface_hub as the judge of the cache's layout."""

import fcntl
import json
import os
import random
import resource
import shutil
import ssl
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
from mock_hub import MODEL, MockHub, blob_hash
from programs import program
from weights import write_gguf

INDEX, SHARD, OTHER_SHARD = "model.safetensors.index.json", "model-1.safetensors", "part 2/model#2.safetensors"


def index_of(*shards):
    return json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}).encode()


CONFIGS = {"config.json": b"{}", "tokenizer.json": b'{"model": 1}', "chat_template.jinja": b""}
CONFIGS["additional_chat_templates/tool_use.jinja"] = b"tools"
NEEDED = CONFIGS | {
    INDEX: index_of(SHARD, OTHER_SHARD, SHARD),
    SHARD: random.Random(1).randbytes(300_000),
    OTHER_SHARD: b"weights",
}
UNNEEDED = dict.fromkeys(["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], b"no")
SHARD_HASH = blob_hash(SHARD, NEEDED[SHARD])


class User:
    """Someone with an empty home folder, whose only hub is the mock."""

    def __init__(self, home, hub):
        self.home = home
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url + "/"}
        self.cache = home / ".cache/huggingface/hub"
        self.blobs = self.cache / "models--org--model/blobs"

    def start(self, model=MODEL, revision="main", download_dir="", files="all", parts=(), room=None, **variables):
        return subprocess.Popen(
            [program("hub_driver"), model, revision, download_dir, files, *parts],
            env=self.environment | variables,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A write past `room` bytes fails as on a full disk, since Python's SIGXFSZ stays ignored.
            preexec_fn=room and (lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))),
            restore_signals=False,
        )

    def finish(self, process, status):
        output, self.log = process.communicate(timeout=60)
        assert process.returncode == status, self.log
        return Path(output.strip())

    def locate(self, **arguments):
        return self.finish(self.start(**arguments), 0)

    def error(self, **arguments):
        self.finish(self.start(**arguments), 1)
        return self.log.splitlines()[-1]

    def leave_partial(self, content):
        self.blobs.mkdir(parents=True)
        (self.blobs / f"{SHARD_HASH}.incomplete").write_bytes(content)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def hub():
    with MockHub(UNNEEDED | NEEDED) as hub:
        yield hub


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)


def test_only_what_is_needed_is_fetched_and_only_once(hub, user):
    assert contents(user.locate(files="configs")) == CONFIGS
    assert contents(user.locate()) == NEEDED
    user.locate()
    assert hub.downloads() == sorted(name for name, content in NEEDED.items() if content)


def test_weights_without_an_index(hub, user):
    del hub.files[INDEX]
    assert set(contents(user.locate())) == {*CONFIGS, SHARD}
    del hub.files[SHARD]
    assert "no .safetensors files" in user.error()


def test_huggingface_hub_reads_the_cache(user):
    folder = user.locate()
    assert huggingface_hub.try_to_load_from_cache(MODEL, SHARD, cache_dir=user.cache) == str(folder / SHARD)
    scan = huggingface_hub.scan_cache_dir(user.cache)
    assert not scan.warnings
    assert [(repo.repo_id, repo.nb_files, set(repo.refs)) for repo in scan.repos] == [(MODEL, len(NEEDED), {"main"})]
    assert os.readlink(folder / SHARD) == f"../../blobs/{SHARD_HASH}"


@pytest.mark.parametrize(
    ("arguments", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "~/h", "HF_HUB_CACHE": "~/c"}, "c"),
        ({"HF_HUB_CACHE": "~/c", "download_dir": "d"}, "d"),
    ],
)
def test_where_the_cache_is(hub, user, arguments, cache):
    assert user.home / user.locate(**arguments) == user.home / cache / "models--org--model/snapshots" / hub.commit


def test_revisions(hub, user):
    for revision in ["refs/pr/1", hub.commit]:
        assert user.locate(revision=revision) == user.locate(revision=revision, HF_HUB_OFFLINE="1")
    assert contents(user.blobs.parent / "refs") == {"refs/pr/1": hub.commit.encode()}
    assert "not a branch" in user.error(revision="../../x")


def test_a_new_commit_reuses_blobs_and_counts_only_when_whole(hub, user):
    old = user.locate()
    hub.commit, hub.files[OTHER_SHARD], hub.served[OTHER_SHARD] = "d" * 40, b"new", b"bad"
    assert "does not match its hash" in user.error()
    assert user.locate(HF_HUB_OFFLINE="1") == old
    hub.served, hub.seen = {}, []
    assert user.locate().name == user.locate(HF_HUB_OFFLINE="1").name == hub.commit
    assert hub.downloads() == [OTHER_SHARD]


def test_folders_need_no_hub(hub, user):
    (user.home / MODEL).mkdir(parents=True)
    (user.home / "model.gguf").touch()
    assert user.locate() == Path(MODEL)
    assert user.locate(model="model.gguf") == Path("model.gguf")
    assert "there is no file other.gguf" in user.error(model="other.gguf")
    for model in ["./missing", "/missing", "a/b/c", "../x", "a/..", "a b", "a?b", ""]:
        assert "neither a folder nor a hub id" in user.error(model=model)
    assert not hub.seen


RELEASES = ["m-Q8_0.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-BF16.gguf"]
RELEASES += [f"BF16/m-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.mark.parametrize(
    ("tag", "files"),
    [("q4_k_m", RELEASES[1:2]), ("UD-Q4_K_M", RELEASES[2:3]), ("m-Q8_0.gguf", RELEASES[:1]), ("BF16", RELEASES[4:])],
)
def test_a_tag_chooses_among_gguf_files(hub, user, tag, files):
    hub.files = {name: name.encode() for name in RELEASES}
    first = user.locate(model=f"{MODEL}:{tag}")
    assert first.read_text() == files[0]
    assert hub.downloads() == files
    assert user.locate(model=f"{MODEL}:{tag}", HF_HUB_OFFLINE="1") == first
    assert user.locate(model=f"{first.parents[files[0].count('/')]}:{tag}") == first
    assert "HF_HUB_OFFLINE" in user.error(model=f"{MODEL}:Q5_K_M", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(("family", "projector"), [("qwen35", ["mmproj-F16.gguf"]), ("gemma3", [])])
def test_a_projector_comes_with_a_gguf_that_can_use_it(hub, user, tmp_path, family, projector):
    hub.files = {"m.gguf": write_gguf(tmp_path / "m.gguf", {}, family).read_bytes()}
    hub.files |= {"a-mmproj-F32.gguf": b"wide", "mmproj-F16.gguf": b"narrow"}
    assert user.locate().name == "m.gguf"
    assert hub.downloads() == ["m.gguf", *projector]


def test_gguf_without_a_fitting_tag(hub, user):
    hub.files = dict.fromkeys([*RELEASES, "config.json"], b"{}")
    for model, cause in [(MODEL, "several GGUF models"), (f"{MODEL}:4_K_M", "no GGUF model for 4_K_M")]:
        assert cause in user.error(model=model)
        assert user.log.endswith("BF16/m-BF16, m-Q4_K_M, m-Q8_0, m-UD-Q4_K_M\n")
    assert not hub.downloads()
    hub.files = dict.fromkeys([RELEASES[0], RELEASES[3]], b"{}")
    assert user.locate().name == RELEASES[0]


def test_a_pipeline_brings_only_the_parts_that_are_asked_for(hub, user):
    described = ["modular_model_index.json", "scheduler/scheduler_config.json", "tokenizer/tokenizer.json"]
    described = dict.fromkeys([*described, "vae/config.json", "transformer/config.json"], b"{}")
    vae = {"vae/diffusion_pytorch_model.safetensors": b"vae"}
    shards = {
        "transformer/diffusion_pytorch_model.safetensors.index.json": index_of(SHARD),
        f"transformer/{SHARD}": b"1",
    }
    unneeded = ["transformer_ref/config.json", "transformer/old.safetensors", "original/vae/config.json"]
    hub.files = described | vae | shards | dict.fromkeys(unneeded, b"no")
    parts = ["scheduler", "tokenizer", "vae", "absent"]
    assert "no config.json" in user.error()
    assert contents(user.locate(parts=[*parts, "transformer"], files="configs")) == described
    folder = user.locate(parts=[*parts, "transformer?"])
    assert contents(folder) == described | vae
    assert user.locate(parts=[*parts, "transformer?"], HF_HUB_OFFLINE="1") == folder
    assert "HF_HUB_OFFLINE" in user.error(parts=[*parts, "transformer"], HF_HUB_OFFLINE="1")
    assert contents(user.locate(parts=[*parts, "transformer"])) == described | vae | shards
    assert user.locate(parts=[*parts, "transformer"], HF_HUB_OFFLINE="1") == folder


def test_one_safetensors_file_by_its_path(hub, user):
    model = f"{MODEL}:{OTHER_SHARD}"
    assert user.locate(model=model).read_bytes() == NEEDED[OTHER_SHARD]
    assert user.locate(model=model, HF_HUB_OFFLINE="1").read_bytes() == NEEDED[OTHER_SHARD]
    assert hub.downloads() == [OTHER_SHARD]
    assert "which the repository lacks" in user.error(model=f"{MODEL}:other.safetensors")


def test_offline(hub, user):
    assert "HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="True")
    assert not hub.seen
    user.locate(files="configs")
    assert "HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="1")
    folder = user.locate()
    hub.refusal = (503, "")
    assert user.locate() == folder
    assert "Using the cached copy" in user.log
    (user.blobs / SHARD_HASH).unlink()
    assert "503" in user.error()


def test_a_hub_that_is_down(user):
    folder = user.locate()
    with MockHub({}) as gone:
        pass
    assert user.locate(HF_ENDPOINT=gone.url) == folder
    assert "check the network" in user.error(HF_ENDPOINT=gone.url, model="org/other")


@pytest.mark.parametrize(
    ("refusal", "remedy"),
    [((401, ""), "set HF_TOKEN"), ((403, "GatedRepo"), "accept its terms"), ((404, "RevisionNotFound"), "--revision")],
)
def test_refusals_name_the_remedy(hub, user, refusal, remedy):
    hub.refusal = refusal
    assert remedy in user.error()


def test_a_mistyped_name_gets_a_suggestion(hub, user):
    hub.others = ["org/model-large", "org/other", "elsewhere/model", "org/modell\x1b"]
    for wrong, meant in [("org/modell", MODEL), ("org/Model-Larg", "org/model-large"), ("ogr/model", MODEL)]:
        assert user.error(model=wrong).endswith(f"(did you mean {meant}?)")
    assert "did you mean" not in user.error(model="org/nothing-alike")
    user.locate()
    assert f"did you mean {MODEL}?" in user.error(model="model", HF_HUB_OFFLINE="1")

    (user.home / "models/Qwen3-0.6B").mkdir(parents=True)
    (user.home / "models/llama-Q8_0.gguf").touch()
    for wrong in ["models/qwen3-0.6b", "./models/Qwen3-06B/"]:
        assert "did you mean Qwen3-0.6B?" in user.error(model=wrong)
    assert "did you mean llama-Q8_0.gguf?" in user.error(model="models/lama-Q8_0.gguf")


def test_a_rate_limit_is_waited_for(hub, user):
    hub.files = {name: NEEDED[name] for name in ["config.json", SHARD]}
    hub.limits = [{"Retry-After": 1}, None, None, None, {"RateLimit": '"resolvers";r=0;t=2'}]
    assert contents(user.locate()) == hub.files
    assert [line.split("waiting ")[1] for line in user.log.splitlines() if "rate" in line] == ["1 s", "2 s"]


def test_a_rate_limit_is_not_waited_for_if_it_is_long_or_there_is_a_copy(hub, user):
    hub.limits = [{"Retry-After": 86400}]
    assert "try again later, or set HF_TOKEN" in user.error()
    folder = user.locate()
    hub.limits = [{"Retry-After": 300}]
    assert user.locate() == folder
    assert "Using the cached copy" in user.log


def test_a_disk_that_is_too_small(hub, user):
    hub.sizes[SHARD] = 2**42
    if shutil.disk_usage(user.home).free > 2**41:
        pytest.skip("this disk has room for the largest file that the hub may list")
    assert "set HF_HOME to a larger disk" in user.error()
    assert SHARD not in hub.downloads()


def test_a_disk_that_fills_up(hub, user):
    assert "make room" in user.error(room=100_000)
    assert not (user.blobs / SHARD_HASH).exists()
    assert "HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="1")
    assert contents(user.locate()) == NEEDED
    assert [seen.range for seen in hub.seen if seen.path.endswith(SHARD)][-1] == "bytes=100000-"


def test_the_token_reaches_the_hub_alone(hub, user):
    user.cache.mkdir(parents=True)
    (user.cache.parent / "token").write_bytes(b"\xef\xbb\xbfhf_file\r\n")
    with MockHub(NEEDED) as hub.storage:
        hub.token = "hf_file"
        assert contents(user.locate()) == NEEDED
    assert [seen.authorization for seen in hub.storage.seen] == [None, None]
    hub.token = "hf_variable"
    user.locate(HF_TOKEN="hf_variable", download_dir="other", files="configs")
    assert "hf_wrong" not in user.error(HF_TOKEN="hf_wrong", download_dir="third")


@pytest.mark.parametrize("ranges", [True, False])
def test_resuming(hub, user, ranges):
    hub.ranges = ranges
    user.leave_partial(NEEDED[SHARD][:100_000])
    assert contents(user.locate()) == NEEDED
    assert [seen.range for seen in hub.seen if seen.path.endswith(SHARD)] == ["bytes=100000-"]


def test_dropped_connections(hub, user):
    hub.cut_after = 40_000
    assert contents(user.locate()) == NEEDED
    assert hub.downloads().count(SHARD) == 8


@pytest.mark.parametrize("size", [1000, 400_000])
def test_a_damaged_partial_file_is_replaced(user, size):
    user.leave_partial(b"x" * size)
    assert contents(user.locate()) == NEEDED


def test_a_truncated_blob_is_replaced(user):
    user.locate()
    os.truncate(user.blobs / SHARD_HASH, 10)
    assert contents(user.locate()) == NEEDED


@pytest.mark.parametrize(
    ("name", "served", "cause"),
    [("config.json", b"[]", "hash"), (OTHER_SHARD, b"wrights", "hash"), (OTHER_SHARD, b"x" * 100, "more than")],
)
def test_wrong_bytes_never_enter_the_cache(hub, user, name, served, cause):
    hub.served[name] = served
    assert cause in user.error()
    assert served not in contents(user.cache).values()


@pytest.mark.parametrize("name", ["../../../x.safetensors", "a/../../x.safetensors", "a\n.safetensors", "{home}/x"])
def test_names_that_leave_the_snapshot(hub, user, name):
    name = name.format(home=user.home)
    hub.files |= {INDEX: index_of(name), name: b"hostile"}
    assert "is not safe" in user.error()
    assert b"hostile" not in contents(user.home).values()


def test_hashes_that_leave_the_cache(hub, user):
    hub.hashes["config.json"] = "../" * 3 + "a" * 31
    assert "no valid hash" in user.error()
    hub.commit = "../" * 3 + "a" * 31
    assert "no hash" in user.error()
    assert not contents(user.home)


def test_a_download_waits_for_another(hub, user):
    locks = user.cache / ".locks/models--org--model"
    locks.mkdir(parents=True)
    with open(locks / f"{SHARD_HASH}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = user.start()
        assert any("Waiting for another download" in line for line in process.stderr)
        (user.blobs / SHARD_HASH).write_bytes(NEEDED[SHARD])
    assert contents(user.finish(process, 0)) == NEEDED
    assert SHARD not in hub.downloads()


def test_several_at_once(hub, user):
    for process in [user.start() for _ in range(4)]:
        assert contents(user.finish(process, 0)) == NEEDED
    assert hub.downloads().count(SHARD) == 1


def test_a_cache_that_cannot_be_written(user):
    (user.home / "file").touch()
    assert "set HF_HOME" in user.error(HF_HOME="~/file")


def test_certificates(user, certificate):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*certificate)
    with MockHub(NEEDED, tls) as hub:
        assert "set SSL_CERT_FILE" in user.error(HF_ENDPOINT=hub.url)
        for name in ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]:
            user.locate(HF_ENDPOINT=hub.url, download_dir=name, **{name: str(certificate[0])})


def test_an_embedders_modules_come_along_and_older_tokenizer_files_only_if_needed(hub, user):
    modules = dict.fromkeys(["modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"], b"[]")
    older = {"vocab.txt": b"a"}
    hub.files = NEEDED | modules | older | {"2_Dense/pytorch_model.bin": b"no"}
    assert contents(user.locate()) == NEEDED | modules
    del hub.files["tokenizer.json"]
    assert older.items() <= contents(user.locate(download_dir=str(user.home / "other"))).items()
