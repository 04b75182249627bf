"""What the client makes of a server's replies, against a stand-in on the loopback address."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from model_patches.tools.compare.process import EngineError
from model_patches.tools.compare.server import Server

REPLIES = {
    "/whole": 'data: {"n": 1}\n\n: keep alive\n\ndata: {"n": 2}\n\ndata: [DONE]\n\n',
    "/failing": 'data: {"n": 1}\n\ndata: {"error": "the engine died"}\n\ndata: [DONE]\n\n',
    "/cut": 'data: {"n": 1}\n\n',
    "/metrics": (
        "# HELP vllm:ended_total Requests that ended 1\n"
        'vllm:ended_total{reason="stop",model="a b"} 2.0\n'
        'vllm:ended_total{reason="length",model="a b"} 1e+01\n'
        "vllm:waiting 0.0\n"
        "python_threads 4.0\n"
    ),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200 if self.path in REPLIES else 400)
        self.end_headers()
        self.wfile.write(REPLIES.get(self.path, "no such option").encode())

    do_POST = do_GET


@pytest.fixture(scope="module")
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        Thread(target=stand_in.serve_forever).start()
        yield Server(f"http://127.0.0.1:{stand_in.server_port}", log_file=None, pid=0, timeout=10)
        stand_in.shutdown()


def test_a_stream_gives_its_chunks(server):
    with server.stream("/whole", {}) as chunks:
        assert list(chunks) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/failing", "the engine died"), ("/cut", "broke off"), ("/other", "no such option")],
)
def test_a_stream_that_fails_is_never_taken_for_a_short_one(server, path, cause):
    with pytest.raises(EngineError, match=cause), server.stream(path, {}) as chunks:
        list(chunks)


def test_metrics_are_summed_over_labels(server):
    assert server.metrics() == {"ended_total": 12, "waiting": 0}
