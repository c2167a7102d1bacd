"""A real S3 server on loopback, and an environment in which a client can reach no other."""

import logging
import os
import urllib.request

SECRET = "dummy-Secret/key-8f3a91c2"


def client_environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy-access-id",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_CONFIG_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }


def use_only(port):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(client_environment(port))


class Moto:
    """Its objects outlast a `stop`."""

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.port = 0
        self.start()
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}/bucket", method="PUT")
        request.add_header("Authorization", "AWS4-HMAC-SHA256 Credential=x/0/us-east-1/s3/x")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    def start(self):
        from moto.server import ThreadedMotoServer

        self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()
        self.port = self._server.get_host_and_port()[1]

    def stop(self):
        self._server.stop()
