"""Starts the built `sluice serve` for tests that talk to it."""

import contextlib
import re
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from programs import environment, program

# A shell's background job ignores SIGINT, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclass
class Server:
    process: subprocess.Popen
    log_file: Path
    url: str = ""

    def log(self):
        return self.log_file.read_text()


@contextlib.contextmanager
def running_server(model, *flags, env=None, status=0):
    """`sluice serve` on a free port of loopback. Afterwards it must shut down with `status`, if there is one."""
    command = [program("sluice"), "serve", str(model), "--port", "0", *map(str, flags)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=environment(env), stderr=log) as process,
    ):
        server = Server(process, Path(log.name))
        try:
            while not (found := re.search(r"at (https?://127\.0\.0\.1:\d+)\n", server.log())):
                assert process.poll() is None, server.log()
                time.sleep(0.01)
            server.url = found[1]
            yield server
            process.terminate()
            assert status in (process.wait(timeout=60), None), server.log()
        finally:
            process.kill()


@pytest.fixture(scope="session")
def serve():
    """`with serve(MODEL, FLAG...) as server:` gives a server of the test's own."""
    return running_server


@pytest.fixture
def certificate(tmp_path):
    """The files of a self-signed certificate for 127.0.0.1 and of its key."""
    files = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    return files
