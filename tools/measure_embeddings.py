"""Inputs a second of `sluice serve` over HTTP, beside sentence-transformers in this process, on the same threads."""

import argparse
import base64
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any

import httpx
import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

QUERY = "How does a class define what its instances do when they are compared?"
BATCH = 32  # sentence-transformers' default, and the size of a request

Runner = Callable[[list[str]], Any]


def corpus() -> dict[str, list[str]]:
    """Sentences, and passages of 120 words, from the manual that comes with Python."""
    text = " ".join(word for word in " ".join(topics.values()).split() if re.fullmatch(r"[A-Za-z,.]+", word))
    words = text.split()
    sentences = [sentence for sentence in dict.fromkeys(text.split(". ")) if 5 <= len(sentence.split()) <= 40]
    return {"sentences": sentences[:256], "passages": [" ".join(words[120 * i :][:120]) for i in range(64)]}


def over_http(client: httpx.Client, reranks: bool) -> Runner:
    def request(texts: list[str]) -> list[Any]:
        if reranks:
            reply = client.post("/score", json={"queries": QUERY, "documents": texts}).raise_for_status()
            return [item["score"] for item in reply.json()["data"]]
        reply = client.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"}).raise_for_status()
        return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in reply.json()["data"]]

    def run(texts: list[str]) -> Any:
        with ThreadPoolExecutor(2) as pool:
            return np.concatenate(list(pool.map(request, [texts[i : i + BATCH] for i in range(0, len(texts), BATCH)])))

    return run


def in_process(name: str, reranks: bool) -> Runner:
    """It gets all texts at once, so that it can sort them by length and pad little."""
    if not reranks:
        return SentenceTransformer(name, device="cpu").encode
    model = CrossEncoder(name, device="cpu")
    return lambda texts: model.predict([(QUERY, text) for text in texts])


def compare(ours: Runner, theirs: Runner, repeats: int) -> None:
    cases = corpus()
    cases["one at a time"] = cases["sentences"][:32]
    for name, texts in cases.items():
        batches = [[text] for text in texts] if name == "one at a time" else [texts]
        seconds: tuple[list[float], list[float]] = ([], [])
        results = []
        for _ in range(repeats):
            for run, times in zip((ours, theirs), seconds, strict=True):
                start = time.perf_counter()
                results.append(np.concatenate([run(batch) for batch in batches]))
                times.append(time.perf_counter() - start)
        rates = [len(texts) / statistics.median(times) for times in seconds]
        print(
            f"{name}: Sluice {rates[0]:.1f}, sentence-transformers {rates[1]:.1f}, ratio {rates[0] / rates[1]:.2f}, "
            f"largest difference {np.abs(results[0] - results[1]).max():.1e}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("model")
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=3)
    options, flags = parser.parse_known_args()
    torch.set_num_threads(options.threads)
    theirs = in_process(options.model, options.rerank)

    command = [options.program, "serve", options.model, "--port=0", "--device=cpu", f"--threads={options.threads}"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[1] for line in server.stderr or () if (found := re.search(r" at (http://\S+)", line)))
            with httpx.Client(base_url=url, timeout=600) as client:
                compare(over_http(client, options.rerank), theirs, options.repeats)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
