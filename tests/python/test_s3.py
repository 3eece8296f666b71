import datetime
import json
import os
import random
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
import s3_server
import safetensors.torch
import stillframe
import torch
from commands import report, run
from counting import Counting
from ranks import KILLED, die, free_port, keepers, run_alone, run_ranks, wait_until
from s3_server import BUCKET, KEY, SECRET
from stillframe import CheckpointError
from test_sharing import frozen_job
from training import Net, assert_resumes, assert_same, barrier, job_under

# Each rank's half takes several parts.
LARGE = 9_000_000


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with s3_server.server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def proxy(port, tmp_path, monkeypatch):
    proxy = s3_server.Proxy(port)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment(proxy.server_port, tmp_path).items():
        monkeypatch.setenv(name, value)
    yield proxy
    proxy.shutdown()
    proxy.server_close()


@pytest.fixture
def url(proxy):
    url = f"s3://{BUCKET}/runs/{uuid.uuid4().hex} +é"
    yield url
    for pid in keepers(url):
        os.kill(pid, signal.SIGKILL)


def keys(port, url):
    prefix = url.split("/", 3)[3] + "/"
    pages = s3_server.client(port).get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
    names = [item["Key"].removeprefix(prefix) for page in pages for item in page.get("Contents", ())]
    return [name for name in names if not name.endswith("/")]


def open_uploads(port, url):
    uploads = s3_server.client(port).list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())
    return [upload for upload in uploads if upload["Key"].startswith(url.split("/", 3)[3])]


def save_steps(url, steps, size=3000, **config):
    job = Counting(url, size, **config)
    with job.checkpoints as checkpoints:
        job.restore()
        for step in steps:
            job.save(step).wait()
        return checkpoints.steps()


def restore(url, size=3000):
    job = Counting(url, size)
    with job.checkpoints:
        return job.restore()


def test_the_conformance_suite_passes(url, port, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    tests = Path(os.environ.get("STILLFRAME_TESTS", Path(__file__).parents[2] / "build/dev/tests/stillframe_tests"))
    variables = os.environ | {"STILLFRAME_TEST_S3": url, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run([tests, "--gtest_filter=*/S3"], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "OK ] Stores/Conformance.OverAThousandFilesAreListedAndRemovedAndNoOthers/S3" in done.stdout


def test_training_resumes_bit_for_bit(url):
    assert_resumes(url, 2, lambda: job_under("fsdp2"))


def test_throttling_and_dropped_connections_lose_nothing(url, proxy, port):
    choose, injected = random.Random(0), set()

    def fault(method, path):
        faults = [(503, "SlowDown"), (500, "InternalError"), "drop the request", "drop the answer", "cut the answer"]
        if method == "POST" and "uploadId" in path:
            faults = [(200, "InternalError"), "drop the answer"]
            fault = next((fault for fault in faults if ("end", fault) not in injected), None)
            injected.add(("end", fault))
        else:
            injected.add(fault := choose.choice(faults) if choose.random() < 0.15 else None)
        return fault

    proxy.fault = fault
    assert run_ranks(2, lambda: save_steps(url, [1, 2, 2, 3], LARGE, keep={"last": 2})) == [[2, 3]] * 2
    assert run_ranks(3, restore, url, LARGE) == [3] * 3
    assert len(injected) == 9
    assert {name.split("/")[0] for name in keys(port, url)} == {".stillframe", "step-2", "step-3"}
    assert not [name for name in keys(port, url) if "pending" in name]


def test_the_keeper_commits_for_killed_trainers_and_serves_their_restart(url):
    def crash():
        Counting(url, LARGE).save(7).wait_captured()
        barrier()
        die()

    def restart():
        job = Counting(url, LARGE)
        with job.checkpoints:
            return job.restore(), job.checkpoints.last_restore.origin

    assert run_ranks(2, crash) == [KILLED] * 2
    assert run_ranks(2, restart) == [(7, "memory")] * 2


def test_a_node_lost_in_mid_upload_leaves_nothing_behind(url, proxy, port):
    def fault(method, path):
        if "partNumber=2" in path:
            for pid in keepers(url):
                os.kill(pid, signal.SIGKILL)

    def interrupted():
        job = Counting(url, LARGE)
        job.restore()
        with pytest.raises(CheckpointError, match="keeper process died"):
            job.save(2).wait()

    run_alone(save_steps, url, [1], LARGE)
    proxy.fault = fault
    run_alone(interrupted)
    proxy.fault = lambda *_: None
    assert open_uploads(port, url)
    assert run_alone(restore, url, LARGE) == 1
    assert not open_uploads(port, url)
    assert {name.split("/")[0] for name in keys(port, url)} == {".stillframe", "step-1"}


def test_damage_falls_back_and_a_refusal_does_not(url, proxy, port):
    def refused():
        with pytest.raises(CheckpointError, match=r"cannot read s3://.*step-2.*AccessDenied"):
            restore(url)

    run_alone(save_steps, url, [1, 2])
    proxy.fault = lambda method, path: (403, "AccessDenied") if method == "GET" and ".distcp" in path else None
    run_alone(refused)
    proxy.fault = lambda *_: None
    victim = next(name for name in keys(port, url) if name.startswith("step-2") and name.endswith("-0.distcp"))
    s3, key = s3_server.client(port), f"{url.split('/', 3)[3]}/{victim}"
    s3.put_object(Bucket=BUCKET, Key=key, Body=s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()[::-1])
    assert "x" in report("verify", url, status=1)["damaged"][0]["entries"]
    assert run_alone(restore, url) == 1
    assert [(one["step"], one["state"]) for one in report("ls", url)["checkpoints"]] == [(1, "saved"), (2, "damaged")]


def test_unchanged_files_are_copied_by_the_server(url, proxy):
    def train():
        job = frozen_job()
        with job.checkpointer(url, keep={"last": 2}) as checkpoints:
            for step in (1, 2, 3):
                job.train(step)
                checkpoints.save(step).wait()

    run_alone(train)
    sent = [sum(size for _, path, _, size in proxy.requests if f"step-{step}/" in path) for step in (1, 3)]
    assert sent[1] < sent[0] / 20
    assert report("verify", url)["ok"]


def test_the_commands_and_the_other_functions_take_urls(url, tmp_path):
    def save():
        stillframe.save({"model": (state := Net().state_dict())}, checkpoint_id=f"{url}/alone")
        return state

    def load():
        stillframe.load_weights(first := Net(), f"{url}/out")
        stillframe.load({"model": (second := Net().state_dict())}, checkpoint_id=f"{url}/alone/")
        return first.state_dict(), second

    expected = run_alone(save)
    run("export", f"{url}/alone", "--to", f"{url}/out", "--shard-size", "500")
    assert_same(run_alone(load), (expected, expected))
    run("export", f"{url}/out", "--to", tmp_path / "local.safetensors")
    assert_same(safetensors.torch.load_file(tmp_path / "local.safetensors")["scale"], expected["scale"])
    assert report("diff", f"{url}/out", tmp_path / "local.safetensors")["changes"] == []
    run_alone(lambda: save_steps(url, [4], log={"level": "info"}))
    assert report("status", url)["ranks"][0]["state"] == "saved"


def test_credentials_are_refreshed_and_never_logged(url, proxy, tmp_path, monkeypatch, capfd):
    source = tmp_path / "credentials.sh"
    source.write_text(f"#!/bin/sh\ncat {tmp_path}/current.json\n")
    source.chmod(0o700)
    (tmp_path / "aws-config").write_text(f"[default]\ncredential_process = {source}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    def issue(secret, seconds):
        expiry = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)).isoformat()
        fields = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": secret, "Expiration": expiry}
        (tmp_path / "next.json").write_text(json.dumps(fields))
        (tmp_path / "next.json").rename(tmp_path / "current.json")

    def train():
        job = Counting(url, log={"level": "debug"})
        job.save(1).wait()
        issue("a-wrong-secret-5678", 3600)
        time.sleep(10)
        with pytest.raises(CheckpointError, match="SignatureDoesNotMatch") as failure:
            job.save(2).wait()
        issue(SECRET, 3600)
        job.save(3).wait()
        job.checkpoints.close()
        return str(failure.value)

    issue(SECRET, 15)
    said = run_alone(train) + "".join(capfd.readouterr())
    logs = [path.read_text() for path in (tmp_path / "state").rglob("*.jsonl")]
    assert len(logs) == 2
    assert not any(secret in text for secret in (SECRET, "a-wrong-secret-5678") for text in (said, *logs))


def test_mistakes_are_named(url, monkeypatch):
    def construct(folder, message):
        with pytest.raises(CheckpointError, match=message):
            stillframe.Checkpointer(folder, extra={"x": torch.ones(1)})

    run_alone(construct, "gs://bucket/run", "must start with s3://")
    run_alone(construct, "s3://bucket/a/../b", "no empty, '.' or '..' part")
    run_alone(construct, Path(url), "lost a slash")
    assert "NoSuchBucket" in run("ls", "s3://absent/run", status=1)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    assert "no answer from http://127.0.0.1" in run("ls", url, status=1)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "no AWS credentials" in run("ls", url, status=1)
    wait_until(lambda: not keepers(url))
