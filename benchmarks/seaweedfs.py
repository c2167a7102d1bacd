"""SeaweedFS as an S3 server on loopback. `weed` comes from conda-forge's `seaweedfs` package."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "bucket"
_SERVICES = ("master", "volume", "filer", "s3")


class SeaweedFs:
    """A context, in which this process's S3 clients reach this server and no other."""

    def __init__(self, weed, folder):
        with contextlib.ExitStack() as held:
            servers = (socket.create_server(("127.0.0.1", 0)) for _ in range(2 * len(_SERVICES)))
            ports = [held.enter_context(server).getsockname()[1] for server in servers]
        self._command = [
            *(weed, "server", f"-dir={folder}", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=100", "-volume.preStopSeconds=0"),
        ]
        self._sockets = []
        for service in _SERVICES:
            self._command.append(f"-{service}.port.grpc={(port := ports.pop())}")
            self._sockets.append(Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock"))
            self._command.append(f"-{service}.port={(port := ports.pop())}")
        self._folder = folder
        self.endpoint = f"http://127.0.0.1:{port}"
        self._process = None

    def __enter__(self):
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            del os.environ[name]
        os.environ.update(
            AWS_ENDPOINT_URL=self.endpoint,
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            AWS_CONFIG_FILE=os.devnull,
            NO_PROXY="127.0.0.1",
        )
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self):
        """Returns once it has stored an object, which after a restart takes it 15 seconds."""
        with (self._folder / "weed.log").open("ab") as log:
            # It accepts the credentials that it finds in the environment.
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self._folder
            )
        config = Config(retries={"max_attempts": 0}, read_timeout=5)
        client = botocore.session.Session().create_client("s3", config=config)
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(BotoCoreError, ClientError):
                client.create_bucket(Bucket=BUCKET)
            with contextlib.suppress(BotoCoreError, ClientError):
                client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
                return
            time.sleep(0.1)
        raise RuntimeError((self._folder / "weed.log").read_text()[-2000:])

    def stop(self):
        """As a crash would, in the middle of whatever it is doing."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            for path in self._sockets:
                path.unlink(missing_ok=True)
