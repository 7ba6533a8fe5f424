"""/v1/videos on made-up weights, through OpenAI's client and in the forms of vLLM-Omni's examples."""

import json
import socket

import openai
import pytest
from api import http_client, ok, openai_client, wait_until
from image_host import Host
from pictures import data_url, file_of, picture
from videos import MINIMAX, NEEDS_FFMPEG, WITH_DUMMY_WEIGHTS, check_clip

pytestmark = [NEEDS_FFMPEG, pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")]
KEY = "secret"
SMALL = {"prompt": "Rain", "size": "64x32", "seconds": "4", "num_inference_steps": 2, "seed": 1}
SLOW = SMALL | {"size": "128x128", "num_inference_steps": 200}
FIRST, LAST = (file_of(picture(64, 32, seed)) for seed in (1, 2))


@pytest.fixture(scope="module")
def host():
    with Host(LAST) as running:
        yield running


@pytest.fixture(scope="module")
def server(serve, host):
    flags = ["--omni", "--served-model-name=h3", "--api-key", KEY, "--allowed-media-domains", host.authority]
    with serve(MINIMAX, *WITH_DUMMY_WEIGHTS, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def http(server):
    with http_client(server) as opened:
        opened.headers["Authorization"] = f"Bearer {KEY}"
        yield opened


@pytest.fixture(scope="module")
def client(server):
    with openai_client(server, KEY) as opened:
        yield opened


@pytest.fixture(autouse=True)
def no_job_left(http):
    yield
    for job in ok(http.get("/v1/videos"))["data"]:
        ok(http.delete(f"/v1/videos/{job['id']}"))


def form(fields):
    """As curl's -F sends them."""
    return [(name, (None, value if isinstance(value, str) else json.dumps(value))) for name, value in fields.items()]


def made(http, files=(), **fields):
    response = http.post("/v1/videos/sync", files=[*form(SMALL | fields), *files])
    assert (response.status_code, response.headers["content-type"]) == (200, "video/mp4"), response.text
    return response.content


def finished(client, extra=None, **fields):
    job = client.videos.create(prompt="Rain", model="h3", extra_body=SMALL | (extra or {}), **fields)
    assert (job.object, job.status, job.progress, job.size) == ("video", "queued", 0, "64x32")
    wait_until(lambda: client.videos.retrieve(job.id).completed_at)
    return client.videos.retrieve(job.id)


def test_MiniMax_job_is_created_polled_fetched_and_deleted(client, http, tmp_path):
    job = finished(client)
    assert (job.status, job.progress, job.error, job.model, job.prompt) == ("completed", 100, None, "h3", "Rain")
    assert (job.seconds, job.num_frames, job.seed) == ("4", 107, 1)
    client.videos.download_content(job.id, variant="video").write_to_file(tmp_path / "job.mp4")
    check_clip(tmp_path / "job.mp4", 64, 32, 107)
    with pytest.raises(openai.BadRequestError, match="thumbnail"):
        client.videos.download_content(job.id, variant="thumbnail")

    clip = (tmp_path / "job.mp4").read_bytes()
    assert made(http) == clip
    assert http.post("/v1/videos/sync", data=SMALL).content == clip
    assert http.post("/v1/videos/sync", json=SMALL).content == clip
    assert made(http, seed=2) != clip
    assert [listed.id for listed in client.videos.list()] == [job.id]
    assert client.videos.delete(job.id).deleted
    for gone in client.videos.retrieve, client.videos.download_content, client.videos.delete:
        with pytest.raises(openai.NotFoundError):
            gone(job.id)


def test_MiniMax_keyframes_come_as_files_or_urls(client, http, host):
    url = data_url(FIRST)
    first = made(http, [("input_reference", ("first.png", FIRST))])
    for job in finished(client, input_reference=FIRST), finished(client, {"input_reference": {"image_url": url}}):
        assert client.videos.download_content(job.id).content == first
    both = made(http, [("input_references", ("image.png", file)) for file in (FIRST, LAST)])
    assert made(http, image_reference=[{"image_url": data_url(file)} for file in (FIRST, LAST)]) == both
    last = made(http, [("input_reference", ("a.png", FIRST))], extra_params={"task": "fl2va", "frame_indices": [-1]})
    assert len({first, both, last, made(http, image_reference={"image_url": f"{host.url}/last.png"})}) == 4


def test_MiniMax_takes_vllm_omnis_extras(http):
    def job(**fields):
        return ok(http.post("/v1/videos", files=form({"prompt": "Rain", "num_inference_steps": 2} | fields)))

    assert job(width=64, height=32, num_frames=125, fps=24)["num_frames"] == 141
    assert job(size="32x32", seconds="4", extra_params={"task": "t2va", "duration": 8.7})["num_frames"] == 209
    width, height = map(int, job(aspect_ratio="9:16", short_edge=768)["size"].split("x"))
    assert width < height
    assert job(size="32x32")["seed"] != job(size="32x32")["seed"]


def test_MiniMax_shifts_reach_the_schedules(http):
    changes = [{}, {"flow_shift": 2}, {"extra_params": {"audio_flow_shift": 9}}]
    assert len({made(http, num_inference_steps=3, **change) for change in changes}) == 3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": "a" * ((64 << 10) + 1)}, "prompt"),
        ({"size": "1280x720"}, "size"),
        ({"size": "4096x4096"}, "size"),
        ({"size": "99999999999x32"}, "size"),
        ({"seconds": "16"}, "seconds"),
        ({"seconds": "four"}, "seconds"),
        ({"fps": 30}, "fps"),
        ({"num_inference_steps": 201}, "num_inference_steps"),
        ({"guidance_scale": 4}, "guidance_scale"),
        ({"negative_prompt": "blur"}, "negative_prompt"),
        ({"num_outputs_per_prompt": 2}, "num_outputs_per_prompt"),
        ({"generate_sound": "False"}, "generate_sound"),
        ({"video_reference": {"video_url": "data:,"}}, "video_reference"),
        ({"extra_params": {"task": "ref2va"}}, "extra_params.task"),
        ({"extra_params": {"task": "fl2va"}}, "extra_params.task"),
        ({"extra_params": {"audio_mode": "lock_source"}}, "extra_params.audio_mode"),
        ({"extra_params": "[1"}, "extra_params"),
        ({"image_reference": {"file_id": "1"}}, "image_reference.file_id"),
        ({"image_reference": {"image_url": data_url(FIRST[:50])}}, "image_reference.image_url"),
        ({"image_reference": {"image_url": f"file://{__file__}"}}, "image_reference.image_url"),
        ({"image_reference": [{"image_url": data_url(FIRST)}] * 3}, "input_reference"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_MiniMax_refuses_by_name_and_makes_no_job(http, fields, param):
    response = http.post("/v1/videos", files=form(SMALL | fields))
    assert (response.status_code, response.json()["error"]["param"]) == (400, param), response.text
    assert ok(http.get("/v1/videos"))["data"] == []


def test_MiniMax_keyframes_follow_the_rules_for_images(serve, http, host):
    def complaint(client, url):
        response = client.post("/v1/videos", json=SMALL | {"input_reference": {"image_url": url}})
        assert response.status_code == 400
        return response.json()["error"]["message"]

    assert "larger than 32" in complaint(http, f"{host.url}/huge")
    assert http.post("/v1/videos", files={"input_reference": bytes(32 << 20)}).status_code == 413
    before = host.connections
    with serve(MINIMAX, *WITH_DUMMY_WEIGHTS) as plain, http_client(plain) as other:
        assert "--allowed-media-domains" in complaint(other, f"{host.url}/image.png")
    assert host.connections == before


def test_MiniMax_queue_has_a_limit_and_deleting_cancels(client, http):
    ids = [ok(http.post("/v1/videos", json=SLOW))["id"] for _ in range(32)]
    for path in "/v1/videos", "/v1/videos/sync":
        full = http.post(path, json=SMALL)
        assert (full.status_code, full.headers["retry-after"]) == (429, "1")
    wait_until(lambda: client.videos.retrieve(ids[0]).status == "in_progress")
    assert client.videos.retrieve(ids[1]).status == "queued"
    assert http.get(f"/v1/videos/{ids[0]}/content").status_code == 404
    assert [job.id for job in client.videos.list(limit=10, order="asc")] == ids
    assert [job.id for job in client.videos.list(after=ids[2])] == [ids[1], ids[0]]
    assert http.get("/v1/videos?limit=101").status_code == 400
    for id in reversed(ids):
        client.videos.delete(id)
    assert finished(client).status == "completed"


def test_MiniMax_client_that_leaves_cancels_its_job(serve):
    body = json.dumps(SLOW)
    with serve(MINIMAX, *WITH_DUMMY_WEIGHTS, "--max-num-queued-reqs=1") as server, http_client(server) as http:
        with socket.create_connection((http.base_url.host, http.base_url.port)) as leaving:
            leaving.sendall(f"POST /v1/videos/sync HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            wait_until(lambda: "has started" in server.log())
            assert http.post("/v1/videos", json=SMALL).status_code == 429
            assert ok(http.get("/v1/videos"))["data"] == []
        wait_until(lambda: "was cancelled" in server.log())
        made(http)


def test_MiniMax_server_needs_its_key_and_stops_during_a_job(serve):
    with serve(MINIMAX, *WITH_DUMMY_WEIGHTS, "--api-key", KEY) as server, http_client(server) as http:
        key = {"x-api-key": KEY}
        path = "/v1/videos/" + ok(http.post("/v1/videos", json=SLOW, headers=key))["id"]
        calls = [("POST", "/v1/videos"), ("POST", "/v1/videos/sync"), ("GET", "/v1/videos"), ("GET", "/v1/models")]
        for method, guarded in [*calls, ("GET", path), ("DELETE", path), ("GET", f"{path}/content")]:
            assert http.request(method, guarded).status_code == 401
        assert http.get("/health").status_code == 200
        assert http.put(path, headers=key).headers["allow"] == "GET, DELETE"
        assert http.post("/v1/videos", json=SMALL | {"model": "sora-2"}, headers=key).status_code == 404
        assert ok(http.get("/v1/models", headers=key))["data"][0]["id"] == str(MINIMAX)
