import subprocess
import sys
from types import SimpleNamespace

import pytest

_SERVER = """
import socket, sys
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0], open(sys.argv[1], "a") as log:
        print("connection", file=log)
"""


@pytest.fixture(scope="session")
def _listener(tmp_path_factory):
    """In a process of its own, since a library may hold the interpreter's lock while it waits for an answer."""
    log = tmp_path_factory.mktemp("loopback") / "log"
    with subprocess.Popen([sys.executable, "-c", _SERVER, log], stdout=subprocess.PIPE) as server:
        yield SimpleNamespace(address=f"http://127.0.0.1:{int(server.stdout.readline())}", log=log)
        server.kill()


@pytest.fixture
def loopback(_listener):
    """The `address` of a server of our own, whose `log` exists once anything has connected to it."""
    _listener.log.unlink(missing_ok=True)
    return _listener
