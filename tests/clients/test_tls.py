"""HTTPS."""

import json
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import httpx
import pytest
from api import ENDLESS, TINY, metric, ok, wait_until
from programs import refusal

SHORT = {"prompt": "Monday,", "max_tokens": 3, "temperature": 0}


@pytest.fixture
def secure(serve, certificate):
    with serve(*TINY, "--ssl-certfile", certificate[0], "--ssl-keyfile", certificate[1]) as server:
        server.trust = ssl.create_default_context(cafile=certificate[0])
        yield server


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_replies_are_those_of_plain_http(secure, http, version):
    secure.trust.maximum_version = version
    large = {"prompt": "Monday, Tuesday. " * 100_000}
    with httpx.Client(base_url=secure.url, verify=secure.trust, timeout=120) as https:
        assert ok(https.post("/tokenize", json=large)) == ok(http.post("/tokenize", json=large))
        texts = [ok(client.post("/v1/completions", json=SHORT))["choices"][0]["text"] for client in (https, http)]
        assert texts[0] == texts[1]
        *events, done = https.post("/v1/completions", json=SHORT | {"stream": True}).text.split("data: ")[1:]
        assert ("".join(json.loads(event)["choices"][0]["text"] for event in events), done) == (texts[1], "[DONE]\n\n")
        with https.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True, "n": 64}) as stream:
            next(stream.iter_lines())
        wait_until(lambda: metric(https, "request_success_total", finished_reason="abort") > 0)


def test_other_clients_harm_nobody_and_a_reply_ends_with_close_notify(secure):
    address = urlsplit(secure.url).hostname, urlsplit(secure.url).port
    with socket.create_connection(address, timeout=60) as stalled:
        stalled.sendall(b"\x16\x03")
        with pytest.raises(httpx.TransportError):
            httpx.get(secure.url.replace("https", "http"))
        plain = socket.create_connection(address, timeout=60)
        with secure.trust.wrap_socket(plain, server_hostname=address[0], suppress_ragged_eofs=False) as connection:
            connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")


def test_files_that_cannot_be_used_are_named(certificate, tmp_path):
    def refused(*flags):
        return refusal("serve", *TINY, "--port=0", *flags)

    public, key = certificate
    other, locked = tmp_path / "other.pem", tmp_path / "locked.pem"
    subprocess.run(["openssl", "genpkey", "-algorithm", "ed448", "-out", other], check=True)
    subprocess.run(["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked], check=True)
    assert "needs --ssl-certfile" in refused("--ssl-keyfile", key)
    assert "must not be empty" in refused("--ssl-certfile", "")
    assert "missing.pem: No such file" in refused("--ssl-certfile", tmp_path / "missing.pem")
    assert "--ssl-certfile must be" in refused("--ssl-certfile", key, "--ssl-keyfile", public)
    assert "--ssl-keyfile must be" in refused("--ssl-certfile", public)
    for wrong in (other, locked):
        assert wrong.name in refused("--ssl-certfile", public, "--ssl-keyfile", wrong)
