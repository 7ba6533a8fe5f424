"""Embedders and rerankers against sentence-transformers and transformers."""

import base64
import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from api import http_client, metric, ok, openai_client, user
from programs import DENSE, IN_FLOAT32, ON_CPU
from sentence_transformers import CrossEncoder, SentenceTransformer

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Ünïcode, 中文 and 🦊",
    "",
    "The river runs past the mill, and the miller counts his sacks. " * 7,
]
LONG = " ".join(f"word{i}" for i in range(2000))  # so long that only its head is tokenized


@contextlib.contextmanager
def serving(serve, name, *flags):
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    with serve(name, *ON_CPU, *flags) as server, http_client(server) as client:
        client.server = server
        yield client


@pytest.fixture(scope="module")
def embedder(serve):
    with serving(serve, EMBEDDER, IN_FLOAT32) as client:
        yield client


@pytest.fixture(scope="module")
def reranker(serve):
    with serving(serve, RERANKER, IN_FLOAT32) as client:
        yield client


@pytest.fixture(scope="module")
def reference(embedder):
    return SentenceTransformer(EMBEDDER, device="cpu")


def column(reply, key):
    assert [item["index"] for item in reply["data"]] == list(range(len(reply["data"])))
    return [item[key] for item in reply["data"]]


def embed(client, inputs, **fields):
    return np.array(column(ok(client.post("/v1/embeddings", json={"input": inputs} | fields)), "embedding"))


def assert_close(ours, theirs, tolerance=2e-5):
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)


def test_embeddings_are_those_of_sentence_transformers(embedder, reference):
    expected, tokens = reference.encode(TEXTS), reference.tokenizer(TEXTS)["input_ids"]
    reply = openai_client(embedder.server).embeddings.create(model=EMBEDDER, input=TEXTS)
    assert_close([item.embedding for item in reply.data], expected)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, tokens))
    assert_close(embed(embedder, tokens), expected)
    for one in (TEXTS[0], tokens[0]):
        assert_close(embed(embedder, one, encoding_format=""), expected[:1])


def test_the_default_precision_keeps_them(serve, reference):
    with serving(serve, EMBEDDER) as client:
        assert (embed(client, TEXTS) * reference.encode(TEXTS)).sum(1).min() > 0.9999


def test_inputs_of_many_requests_share_steps(embedder, reference):
    texts = [f"Sentence {i} of many" + ", and more" * (i % 7) for i in range(120)]
    steps = metric(embedder, "iteration_tokens_total_count")
    with ThreadPoolExecutor(3) as pool:
        parts = list(pool.map(lambda i: embed(embedder, texts[i : i + 40]), range(0, 120, 40)))
    assert_close(np.concatenate(parts), reference.encode(texts))
    assert metric(embedder, "iteration_tokens_total_count") - steps <= 6
    assert ok(embedder.get("/load"))["server_load"] == metric(embedder, "num_requests_running") == 0


def test_a_long_text_is_cut_only_on_request(embedder, reference):
    error = embedder.post("/v1/embeddings", json={"input": ["short", LONG]}).json()["error"]
    assert error["code"] == 400
    assert "maximum context length is 256 tokens. However, input 1 contains" in error["message"]
    assert_close(embed(embedder, LONG, truncate_prompt_tokens=-1), reference.encode([LONG]))
    ends = embed(embedder, "one two three four", truncate_prompt_tokens=4, truncation_side="left")
    assert_close(ends, reference.encode(["three four"]))


def test_pooling_gives_each_token_on_request(embedder, reference):
    each = ok(embedder.post("/pooling", json={"input": TEXTS[:2], "task": "token_embed", "use_activation": False}))
    for ours, theirs in zip(
        column(each, "data"), reference.encode(TEXTS[:2], output_value="token_embeddings"), strict=True
    ):
        assert_close(ours, theirs, 1e-4)
    assert_close(column(ok(embedder.post("/pooling", json={"input": TEXTS})), "data"), reference.encode(TEXTS))


def test_coheres_embed(embedder, reference):
    texts, types = [TEXTS[0], LONG], ["float", "base64", "binary", "ubinary"]
    body = {"texts": texts, "input_type": "search_document", "embedding_types": types}
    vectors = ok(embedder.post("/v2/embed", json=body))["embeddings"]
    assert_close(vectors["float"], reference.encode(texts))
    assert_close([np.frombuffer(base64.b64decode(text), "<f4") for text in vectors["base64"]], vectors["float"], 1e-8)
    for kind in ("binary", "ubinary"):
        assert vectors[kind] == reference.encode(texts, precision=kind).tolist()
    assert embedder.post("/v2/embed", json=body | {"truncate": "NONE"}).status_code == 400


def test_an_embedder_scores_by_the_cosine(embedder, reference):
    reply = ok(embedder.post("/v1/score", json={"text_1": QUERY, "text_2": TEXTS}))
    assert_close(column(reply, "score"), reference.encode(TEXTS) @ reference.encode(QUERY))


def test_scores_are_those_of_the_cross_encoder(reranker):
    documents = [*filter(None, TEXTS), LONG]
    expected = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in documents])
    cut = {"truncate_prompt_tokens": -1}
    for queries in (QUERY, [QUERY] * len(documents)):
        reply = ok(reranker.post("/score", json={"queries": queries, "documents": documents} | cut))
        assert_close(column(reply, "score"), expected, 1e-3)

    for path, given in (
        ("/rerank", documents[:4]),
        ("/v1/rerank", documents),
        ("/v2/rerank", [{"text": t} for t in documents]),
    ):
        best = np.argsort(-expected[: len(given)])[:3]
        body = {"query": QUERY, "documents": given, "top_n": 3, "use_activation": True}
        results = ok(reranker.post(path, json=body | cut))["results"]
        assert [(result["index"], result["document"]["text"]) for result in results] == [
            (i, documents[i]) for i in best
        ]
        assert_close([result["relevance_score"] for result in results], 1 / (1 + np.exp(-expected[best])), 1e-4)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/embeddings", {}, "input"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": [""] * 4097}, "input"),
        ("/v1/embeddings", {"input": ["a", None]}, "input[1]"),
        ("/v1/embeddings", {"input": [[]]}, "input"),
        ("/v1/embeddings", {"input": [[101], [40000]]}, "prompt"),
        ("/v1/embeddings", {"input": "a", "dimensions": 64}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "input"),
        ("/pooling", {"input": [[5] * 256] * 200, "task": "token_embed"}, "input"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "text_1"),
        ("/rerank", {"query": ["a"], "documents": ["a"]}, "query"),
        ("/rerank", {"query": "a", "documents": ["a"], "max_tokens_per_doc": 5}, "max_tokens_per_doc"),
        ("/classify", {"input": "a"}, "model"),
        ("/v1/completions", {"prompt": "a"}, "model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_field(embedder, path, body, field):
    error = embedder.post(path, json=body).json()["error"]
    assert (error["code"], error["param"]) == (400, field), error


def test_a_long_query_is_not_multiplied(reranker):
    for long in ({"query": "a " * 500_000}, {"query": "a", "instruction": "a " * 500_000}):
        body = {"documents": ["b"] * 4000, "truncate_prompt_tokens": -1} | long
        assert "Split the request" in reranker.post("/rerank", json=body).json()["error"]["message"]


def test_a_model_that_writes_gives_no_vectors(http):
    assert "--runner pooling" in http.post("/v1/embeddings", json={"input": "a"}).json()["error"]["message"]


def small_qwen3(kind, folder, **settings):
    """With random weights, and the trained checkpoint's tokenizer."""
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    torch.manual_seed(0)
    model = kind(transformers.Qwen3Config(vocab_size=2176, num_hidden_layers=2, **shape, **settings)).eval()
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    model.bfloat16().save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(DENSE / name, folder)
    return kind.from_pretrained(folder, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(folder)


IN_CHUNKS = [*ON_CPU, IN_FLOAT32, "--max-model-len=512", "--max-num-batched-tokens=32"]


@pytest.mark.parametrize("rows", ["LAST", "MEAN"])
@torch.no_grad()
def test_a_decoder_embeds_in_chunks_with_its_prefixes(serve, tmp_path, rows):
    model, tokenizer = small_qwen3(transformers.Qwen3ForCausalLM, tmp_path, is_matryoshka=True)
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "Find: "}}))

    def expected(text, dimensions=None):
        hidden = model.model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, :, :dimensions]
        return torch.nn.functional.normalize(hidden[-1:] if rows == "LAST" else hidden.mean(0, keepdim=True))

    flags = ["--runner=pooling", "--pooler-config.pooling_type", rows]
    with serve(tmp_path, *IN_CHUNKS, *flags) as server, http_client(server) as client:
        for _ in range(2):
            assert_close(embed(client, TEXTS[-1]), expected(TEXTS[-1]), 1e-4)
        assert (metric(client, "prefix_cache_hits_total") > 0) == (rows == "LAST")
        assert_close(embed(client, QUERY, input_type="query", dimensions=32), expected(f"Find: {QUERY}", 32), 1e-4)
        chat = tokenizer.apply_chat_template(user(QUERY), tokenize=False)
        assert_close(embed(client, None, messages=user(QUERY)), expected(chat), 1e-4)


@torch.no_grad()
def test_a_classifier_gives_probabilities(serve, tmp_path):
    labels = dict(enumerate(["low", "middle", "high"]))
    model, tokenizer = small_qwen3(transformers.Qwen3ForSequenceClassification, tmp_path, id2label=labels)
    expected = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS[:3]]).softmax(1)
    with serve(tmp_path, *IN_CHUNKS) as server, http_client(server) as client:
        reply = ok(client.post("/classify", json={"input": TEXTS[:3]}))
        assert client.post("/rerank", json={"query": "a", "documents": ["b"]}).status_code == 400
    assert_close(column(reply, "probs"), expected, 1e-4)
    assert column(reply, "label") == [labels[index] for index in expected.argmax(1).tolist()]


@torch.no_grad()
def test_a_decoder_reranks_through_its_template(serve, tmp_path):
    model, tokenizer = small_qwen3(transformers.Qwen3ForSequenceClassification, tmp_path, num_labels=1)
    template = "".join(
        f"{role}: {{{{ messages | selectattr('role', 'eq', '{role}') | map(attribute='content') | join }}}}\n"
        for role in ("system", "query", "document")
    )

    def expected(document):
        text = f"system: Judge.\nquery: {QUERY}\ndocument: {document}\nVerdict:"
        return model(**tokenizer(text, return_tensors="pt")).logits.sigmoid().item(), len(tokenizer.encode(text))

    with serve(tmp_path, *IN_CHUNKS, "--chat-template", template + "Verdict:") as server, http_client(server) as client:
        body = {"queries": QUERY, "documents": [TEXTS[0], TEXTS[0] + " " + TEXTS[1]], "instruction": "Judge."}
        whole = column(ok(client.post("/score", json=body)), "score")
        score, length = expected(TEXTS[0])
        cut = column(ok(client.post("/score", json=body | {"truncate_prompt_tokens": length})), "score")
    assert_close([*whole, *cut], [score, expected(body["documents"][1])[0], score, score], 1e-4)
