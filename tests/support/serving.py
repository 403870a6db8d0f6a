"""A real service for tests."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from offramp import _native


class Service:
    def __init__(self, *arguments, socket=None, state=None):
        self._folder = tempfile.TemporaryDirectory()  # pytest's paths are too long for a socket.
        self.socket = socket or str(Path(self._folder.name) / "socket")
        self.log = Path(self._folder.name) / "log"
        command = [sys.executable, "-m", "offramp", "serve", "--socket", self.socket, *arguments]
        environment = os.environ | {"XDG_STATE_HOME": str(state or self._folder.name)}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=environment)
        while "listening" not in self.log.read_text() and self.process.poll() is None:
            time.sleep(0.01)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(timeout=60) == 0

    def section(self, job):
        return {"service": {"socket": self.socket, "job": job}}

    def ask(self, request):
        return json.loads(_native.ask_service(self.socket, json.dumps(request), lambda _: None))
