"""The text layer, reached through driver.cpp."""

import json
import subprocess

from programs import program


class Refused(Exception):
    """The layer threw its Error."""


class Driver:
    def __init__(self):
        self._process = subprocess.Popen([program("text_driver")], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.seconds = 0.0  # that the layer spent on the last call

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def __call__(self, action, **fields):
        self._process.stdin.write(json.dumps({"action": action, **fields}).encode() + b"\n")
        self._process.stdin.flush()
        line = self._process.stdout.readline()
        assert line, f"the driver died with status {self._process.wait()}"
        answer = json.loads(line)
        if "error" in answer:
            raise Refused(answer["error"])
        self.seconds = answer["seconds"]
        return answer["result"]

    def render(self, source, variables=None):
        self("parse", source=source)
        return self("render", variables=variables or {})
