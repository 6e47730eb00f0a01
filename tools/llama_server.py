"""llama.cpp's server on a free port of this machine."""

import socket
import subprocess
from contextlib import contextmanager

import urllib3


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(program, gguf, *options, port=None):
    """Yields its URL once it answers. It is killed at the end."""
    port = port or free_port()
    command = [program, "-m", gguf, "--host", "127.0.0.1", "--port", port, *options]
    with subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            patient = urllib3.Retry(total=60, backoff_factor=0.1, backoff_max=1, status_forcelist=[503])
            urllib3.request("GET", f"http://127.0.0.1:{port}/health", retries=patient)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def ask(url, path, body):
    return urllib3.request("POST", f"{url}/{path}", json=body, timeout=3600).json()
