"""What travels between ranks besides tokens: an image's rows, and pooled vectors."""

import pytest
import test_images
from api import http_client, ok
from programs import DENSE
from test_ranks import DEVICE, FLAGS

folder = test_images.folder
TOLERANCE = 2e-4 if DEVICE == "cpu" else 0.1


def answers(serve, model, splits, ask):
    for split in splits:
        with serve(model, *FLAGS, *split.split()) as server, http_client(server) as http:
            yield ask(http)


def test_an_image_gives_the_same_reply(serve, folder):
    def ask(http):
        (choice,) = ok(test_images.post(http, test_images.parts("Look:", test_images.WIDE)))["choices"]
        return [entry["logprob"] for entry in choice["logprobs"]["content"]]

    alone, *split = answers(serve, folder, ["", "-tp=2", "-pp=2 -dp=2"], ask)
    assert split == [pytest.approx(alone, abs=TOLERANCE)] * 2


def test_embeddings_are_the_same(serve):
    def ask(http):
        vectors = ok(http.post("/v1/embeddings", json={"input": ["The little fox", "Once upon a time " * 40]}))["data"]
        return [value for vector in vectors for value in vector["embedding"]]

    alone, split = answers(serve, DENSE, ["--runner=pooling", "--runner=pooling -tp=2 -pp=2"], ask)
    assert split == pytest.approx(alone, abs=TOLERANCE)
