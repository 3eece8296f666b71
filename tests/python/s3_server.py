"""A real S3 server on loopback, and a proxy in front of it that can misbehave."""

import contextlib
import http.client
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session
from ranks import free_port

KEY, SECRET, BUCKET = "stillframe-test", "not-a-real-secret-1234", "checkpoints"
_WEED = shutil.which("weed", path=f"{Path(sys.prefix) / 'seaweedfs/bin'}{os.pathsep}{os.environ['PATH']}")


def environment(port, folder):
    """Nothing of the user's own AWS settings, and no way out of this machine."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(folder / "aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "aws-credentials"),
        "XDG_STATE_HOME": str(folder / "state"),
        "no_proxy": "127.0.0.1",
    }


def client(port):
    config = botocore.config.Config(
        proxies={}, retries={"max_attempts": 0}, request_checksum_calculation="when_required"
    )
    return botocore.session.get_session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=config,
    )


@contextlib.contextmanager
def server(folder):
    """Yields its port."""
    assert _WEED, "SeaweedFS is not installed. `make test` installs it"
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = set()
    while len(ports) < len(names):
        ports.add(free_port())
    options = dict(zip(names, ports, strict=True)) | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3": "true",
        "s3.config": folder / "identities.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.electionTimeout": "300ms",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 200,
        "volume.minFreeSpace": "100MiB",
    }
    with (folder / "log").open("w") as log:
        command = [_WEED, "server", *(f"-{name}={value}" for name, value in options.items())]
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        _create_bucket(client(options["s3.port"]))
        yield options["s3.port"]
    finally:
        process.kill()
        process.wait()


def _create_bucket(s3):
    deadline = time.monotonic() + 120
    while True:
        try:
            with contextlib.suppress(s3.exceptions.BucketAlreadyOwnedByYou, s3.exceptions.BucketAlreadyExists):
                s3.create_bucket(Bucket=BUCKET)
            # A small object would not wait for the server's volumes.
            return s3.put_object(Bucket=BUCKET, Key="ready", Body=bytes(2**23))
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status, body, headers=(), cut=False):
        self.send_response(status)
        for name, value in (
            {"content-length": str(len(body))} | {name.lower(): value for name, value in headers}
        ).items():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut

    def relay(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((self.command, self.path, self.headers, len(body)))
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, tuple):
            return self.answer(fault[0], f"<Error><Code>{fault[1]}</Code><Message>injected</Message></Error>".encode())
        self.close_connection = True
        if fault == "drop the request":
            return None
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = upstream.getresponse()
            content = response.read()
        if fault == "drop the answer":
            return None
        return self.answer(response.status, content, response.getheaders(), cut=fault == "cut the answer")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(method, path)` gives None, (status, code), "drop the request", "drop the answer" or "cut the answer"."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.requests = upstream, []
        self.fault = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # Killed clients hang up.
