"""Images in the three APIs, against transformers' processor and model on a small Qwen3.5 with random weights."""

import base64
import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
import torch
import transformers
from api import http_client, metric, ok, openai_client, user, wait_until
from image_host import Host
from pictures import data_url, file_of, picture
from programs import HYBRID, IN_FLOAT32, ON_CPU

CHAT = "/v1/chat/completions"
FLAGS = [*ON_CPU, IN_FLOAT32, "--max-model-len=600", "--max-num-batched-tokens=40"]
WIDE, TALL, SMALL = picture(330, 150, seed=1), picture(100, 230, seed=2), picture(20, 20, seed=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved = tmp_path_factory.mktemp("vision")
    config = json.loads((HYBRID / "config.json").read_text())
    text = config["text_config"]
    config = transformers.Qwen3_5Config(
        text_config={key: text[key] for key in ("vocab_size", "hidden_size", "eos_token_id")}
        | {"num_hidden_layers": 3, "layer_types": ["full_attention", "linear_attention", "full_attention"]}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256, "intermediate_size": 128}
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
        | {"rope_parameters": text["rope_parameters"] | {"rope_theta": 100}},
        vision_config=config["vision_config"] | {"depth": 2, "hidden_size": 64, "num_heads": 2},
        **{key: value for key, value in config.items() if key.endswith("_token_id") and key != "eos_token_id"},
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * (weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.2)
    model.bfloat16().save_pretrained(saved)
    for name in HYBRID.iterdir():
        if name.name.startswith(("tokenizer", "chat_template")) or "preprocessor" in name.name:
            shutil.copy(name, saved)
    return saved


@pytest.fixture(scope="module")
def server(serve, folder):
    with serve(folder, *FLAGS) as running:
        yield running


@pytest.fixture(scope="module")
def web(server):
    with http_client(server) as client:
        yield client


def parts(*items):
    """Texts and images as OpenAI's parts."""
    return [
        {"type": "text", "text": item} if isinstance(item, str) else link(data_url(file_of(item))) for item in items
    ]


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


def post(web, content, **fields):
    body = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    return web.post(CHAT, json=body | {"messages": user(content)} | fields)


def scores(reply):
    return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_replies_are_those_of_transformers_alone_and_together(web, folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    cases = [(WIDE, "What is this?"), ("Compare ", TALL, " with ", WIDE, SMALL), ("Nothing to see.",), (SMALL,)]
    alone = [ok(post(web, parts(*case), cache_salt="alone")) for case in cases]
    with ThreadPoolExecutor(len(cases)) as pool:
        together = list(pool.map(lambda case: ok(post(web, parts(*case), cache_salt="together")), cases))

    for case, reply, batched in zip(cases, alone, together, strict=True):
        content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in case]
        inputs = processor.apply_chat_template(
            user(content), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()
        output = torch.tensor([reply["choices"][0]["token_ids"]])
        for key, more in {"input_ids": output, "attention_mask": output**0, "mm_token_type_ids": output * 0}.items():
            inputs[key] = torch.cat((inputs[key], more), 1)
        with torch.no_grad():
            logits = model(**inputs).logits[0, -1 - output.shape[1] : -1]
        expected = logits.log_softmax(-1).gather(1, output.T)[:, 0].tolist()
        assert scores(reply) == pytest.approx(expected, abs=2e-3)
        assert scores(batched) == pytest.approx(expected, abs=2e-3)


def test_the_three_apis_make_one_prompt(server, web):
    file, question = file_of(WIDE, "JPEG"), "What is this?"
    reply = ok(post(web, [link(data_url(file)), *parts(question)], include_reasoning=True))
    thought, count = reply["choices"][0]["message"]["reasoning"], reply["usage"]["prompt_tokens"]
    assert (
        ok(web.post("/tokenize", json={"messages": user([link(data_url(file)), *parts(question)])}))["count"] == count
    )

    content = [{"type": "input_image", "image_url": data_url(file)}, {"type": "input_text", "text": question}]
    response = openai_client(server).responses.create(input=user(content), temperature=0, max_output_tokens=6)
    assert (response.usage.input_tokens, response.output[0].content[0].text) == (count, thought)

    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(file).decode()}
    request = {"model": "claude-x", "messages": user([{"type": "image", "source": source}, *parts(question)])}
    messages = anthropic.Anthropic(base_url=server.url, api_key="unused").messages
    assert messages.count_tokens(**request).input_tokens == count
    with messages.stream(**request, max_tokens=6, extra_body={"temperature": 0}) as stream:
        assert stream.get_final_message().content[0].thinking == thought


def test_a_tool_may_return_an_image(web):
    def count(*result):
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        answer = {"type": "tool_result", "tool_use_id": "1", "content": list(result)}
        messages = [*user("Look."), {"role": "assistant", "content": [call]}, *user([answer])]
        return ok(web.post("/v1/messages/count_tokens", json={"messages": messages}))["input_tokens"]

    image = {"type": "image", "source": {"type": "url", "url": data_url(file_of(WIDE))}}
    assert count(image, image) - count(image) == 2 + 10 * 5


def test_the_cache_knows_an_image_by_its_pixels(web):
    image, other = picture(320, 320, seed=4), picture(320, 320, seed=5)
    first = ok(post(web, parts(image, "Describe it.")))
    encoded = metric(web, "encoded_images_total")
    again = ok(post(web, [link(data_url(file_of(image, "WEBP", lossless=True))), *parts("Describe it.")]))
    assert cached(again) > 100
    assert scores(again) == pytest.approx(scores(first), abs=1e-3)
    assert cached(ok(post(web, parts("Another start", image)))) < 10
    assert metric(web, "encoded_images_total") == encoded

    changed = ok(post(web, parts(other, "Describe it."), n=2))
    assert cached(changed) < 10
    assert scores(changed) != pytest.approx(scores(first), abs=1e-2)
    assert metric(web, "encoded_images_total") == encoded + 1
    assert cached(ok(post(web, parts(other, "Describe it."), cache_salt="another user"))) == 0
    assert metric(web, "encoded_images_total") == encoded + 2


def test_a_request_may_ask_for_fewer_pixels(web):
    counts = [
        ok(post(web, parts(picture(320, 320)), mm_processor_kwargs=kwargs))["usage"]["prompt_tokens"]
        for kwargs in ({}, {"max_pixels": 128 * 128})
    ]
    assert counts[0] - counts[1] == 100 - 16


@pytest.mark.parametrize(
    ("content", "fields", "words"),
    [
        ([link("data:image/png;base64,!!")], {}, "messages[0].content[0] cannot be used as an image: its data is not"),
        ([link(data_url(b"text"))], {}, "not a PNG, JPEG or WebP"),
        ([link("picture.png")], {}, "must start with"),
        ([link("file:///picture.png")], {}, "--allowed-local-media-path"),
        (parts("<|image_pad|>", SMALL), {}, "2 place(s) for 1 image(s)"),
        (parts(*[picture(512, 512)] * 3), {}, "maximum context length is 600"),
        (parts(*[picture(512, 512)] * 5), {}, "at least"),
        (parts(SMALL), {"truncate_prompt_tokens": 5}, "cannot be combined with images"),
        (parts(SMALL), {"mm_processor_kwargs": {"max_pixels": 1 << 24}}, "may not raise"),
        (parts(SMALL), {"mm_processor_kwargs": {"fps": 2}}, "cannot set 'fps'"),
        ([{"type": "video_url", "video_url": {"url": ""}}], {}, "'video_url' is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_gets_400(web, content, fields, words):
    assert words in refusal(post(web, content, **fields))


@pytest.mark.parametrize("flags", [["--language-model-only"], ["--limit-mm-per-prompt.image", "0"]])
def test_the_tower_can_be_left_out(serve, folder, web, flags):
    with serve(folder, *FLAGS, *flags) as server, http_client(server) as plain:
        assert "--language-model-only" in refusal(post(plain, parts(SMALL)))
        assert scores(ok(post(plain, "Hello"))) == pytest.approx(scores(ok(post(web, "Hello"))), abs=1e-4)


def test_by_default_no_private_address_is_reached(serve, folder):
    with Host(file_of(SMALL)) as host, serve(folder, *FLAGS, env={"http_proxy": host.url, "no_proxy": ""}) as server:
        for name in ("127.0.0.1", "localhost", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]"):
            url = f"http://{name}:{host.server_port}/a.png"
            assert "not at a public address" in refusal(post(http_client(server), [link(url)]))
        assert host.connections == 0


def test_downloads_keep_to_the_allowed_hosts_and_files_to_their_folder(serve, folder, web, tmp_path):
    media, secret = tmp_path / "media", tmp_path / "media-not.png"
    media.mkdir()
    for file in (media / "a b.png", secret):
        file.write_bytes(file_of(SMALL))
    (media / "link.png").symlink_to(secret)
    expected = scores(ok(post(web, parts(SMALL))))

    with Host(file_of(SMALL)) as good, Host(file_of(SMALL)) as other, contextlib.ExitStack() as stack:
        flags = ["--allowed-media-domains", good.authority, "--allowed-local-media-path", media]
        flags += ["--limit-mm-per-prompt", '{"image": 1}']
        server = stack.enter_context(serve(folder, *FLAGS, *flags, env={"VLLM_IMAGE_FETCH_TIMEOUT": "2"}))
        client = stack.enter_context(http_client(server))
        for url in (f"{good.url}/a.png", f"{good.url}/to?/a.png", (media / "a b.png").as_uri()):
            assert scores(ok(post(client, [link(url)]))) == pytest.approx(expected, abs=1e-3)
        for url, words in {
            other.url: "not among",
            f"http://{good.authority}@{other.authority}/": "not among",
            f"http://{good.authority}\\@{other.authority}/": "cannot be used",
            f"{good.url}/to?{other.url}": "not among",
            f"{good.url}/to?{secret.as_uri()}": "redirects to",
            f"{good.url}/loop": "redirects more than",
            f"{good.url}/missing": "answered 404",
            f"{good.url}/huge": "larger than",
            secret.as_uri(): "no file under",
            f"{media.as_uri()}/%2e%2e/{secret.name}": "no file under",
            (media / "link.png").as_uri(): "no file under",
        }.items():
            assert words in refusal(post(client, [link(url)])), url
        assert other.connections == 0
        assert "At most 1 image" in refusal(post(client, parts(SMALL, SMALL)))

        # More silent downloads than the server has workers hold up nobody else.
        before = good.connections
        with ThreadPoolExecutor(8) as pool:
            waiting = [pool.submit(post, client, [link(f"{good.url}/silent")]) for _ in range(8)]
            wait_until(lambda: good.connections == before + 8)
            ok(post(client, parts(SMALL)))
            assert all("VLLM_IMAGE_FETCH_TIMEOUT" in refusal(each.result()) for each in waiting)
        wait_until(lambda: good.abandoned == 8)
