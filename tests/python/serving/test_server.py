"""The example behind gunicorn, on loopback. It downloads MiniLM from the hub."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from sentence_transformers import SentenceTransformer

import versions
from oracle import assert_same

EXAMPLES = Path(__file__).parents[3] / "examples/serve"
PATIENCE = 240  # Seconds. Only a hang gets there.
WORDS = ["a", "leather", "strop", "keeps", "the", "old", "razor", "sharp"] * 40
# One text, equal lengths, padding, more than one of `encode`'s batches, and a text that is cut.
LENGTHS = [[1], [40], [5, 5], [0, 9, 30], list(range(1, 34)), [300, 2]]
REQUESTS = [[" ".join(WORDS[:count]) for count in lengths] for lengths in LENGTHS]


class Server:
    """Requests wait on the listening socket until a worker takes them."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port, number = listener.getsockname()[1], listener.fileno()
            options = f"--preload --workers 2 --timeout {PATIENCE} --bind fd://{number}".split()
            self.process = psutil.Popen(
                [sys.executable, "-m", "gunicorn", *options, "embeddings:application"],
                cwd=EXAMPLES,
                env=os.environ
                | {"STROP_CACHE_DIR": str(folder / "cache"), "XDG_RUNTIME_DIR": str(folder)},
                pass_fds=[number],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ask(self, method, path, body=None, status=200):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            connection.request(method, path, body)
            response = connection.getresponse()
            assert response.status == status
            return json.load(response)

    def embed(self, texts):
        return torch.tensor(self.ask("POST", "/embed", json.dumps(texts)))

    def workers(self, without=None):
        end = time.monotonic() + PATIENCE
        while len(found := self.process.children()) != 2 or without in found:
            assert self.process.poll() is None and time.monotonic() < end
            time.sleep(0.05)
        return found


def check_traffic(server, expected):
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(server.embed, REQUESTS * 2)), expected * 2, tolerance=1e-4)


def check_each_worker(server, workers, expected):
    for worker, other in (workers, workers[::-1]):
        other.suspend()
        before = server.ask("GET", "/status")
        assert_same(server.embed(REQUESTS[3]), expected[3], tolerance=1e-4)
        after = server.ask("GET", "/status")
        other.resume()
        assert before["worker"] == after["worker"] == worker.pid
        assert (after["engine_calls"], after["eager_reasons"]) == (before["engine_calls"] + 1, {})


def test_workers_give_eagers_vectors_through_a_crash_and_a_restart(tmp_path):
    with contextlib.closing(Server(tmp_path)) as server:
        plain = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
        expected = [plain.encode(texts, convert_to_tensor=True) for texts in REQUESTS]
        check_traffic(server, expected)
        assert "list of strings" in server.ask("POST", "/embed", "[1]", status=400)["error"]
        workers = server.workers()
        check_each_worker(server, workers, expected)

        workers[0].kill()
        check_traffic(server, expected)
        check_each_worker(server, server.workers(without=workers[0]), expected)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0

    with contextlib.closing(Server(tmp_path)) as server:
        check_traffic(server, expected)
        check_each_worker(server, server.workers(), expected)
        status = server.ask("GET", "/status")
        if versions.HAS_SHORT_CUTS:
            assert status["captures"] == 0 < status["cached_captures"]
