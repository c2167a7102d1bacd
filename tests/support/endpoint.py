"""A web server on loopback that keeps what `Notify` sends it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "Zq81-private-path"


class Endpoint:
    """A context. `messages` has each POST's JSON, and `pings` each GET's path.

    The next `failures` requests get status 500, and none is answered while `answering` is clear.
    """

    def __init__(self, failures=0):
        self.messages, self.pings, self.paths = [], [], []
        self.failures = failures
        self.answering = threading.Event()
        self.answering.set()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.endpoint = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/{SECRET}"

    @property
    def titles(self):
        return [message["title"] for message in self.messages]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._answer(self.server.endpoint.messages, message)

    def do_GET(self):
        self._answer(self.server.endpoint.pings, self.path)

    def _answer(self, received, item):
        endpoint = self.server.endpoint
        endpoint.paths.append(self.path)
        endpoint.answering.wait()
        if fails := endpoint.failures > 0:
            endpoint.failures -= 1
        else:
            received.append(item)
        self.send_response(500 if fails else 200)
        self.end_headers()

    def log_message(self, *args):
        pass
