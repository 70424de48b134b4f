"""S3 as its documentation says that it can be: busy, slow, with folder objects and with versions."""

import re
import threading
import uuid
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pyarrow as pa
import pytest
from adbc_driver_manager import Error

from harness import wait_until
from test_s3 import ERASE, SHOP, TOTALS, refusal


class Front(ThreadingHTTPServer):
    """Stands before the real service, and gives the errors in `script` to the next requests that match."""

    def __init__(self, endpoint: str):
        super().__init__(("127.0.0.1", 0), Passing)
        self.behind, self.script, self.heads = endpoint.partition("://")[2], [], []
        self.env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Passing(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        body, script = self.rfile.read(int(self.headers.get("content-length", 0))), self.server.script
        self.server.heads.append(self.headers)
        if script and re.search(script[0][0], f"{self.command} {self.path}"):
            _, status, code = script.pop(0)
            content = f"<Error><Code>{code}</Code></Error>".encode()
            headers = [("content-length", len(content))]
        else:
            connection = HTTPConnection(self.server.behind)
            connection.request(self.command, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            status, content = reply.status, reply.read()
            headers = [(name, value) for name, value in reply.getheaders() if name.lower() != "transfer-encoding"]
            headers += [] if reply.getheader("content-length") else [("content-length", len(content))]
            connection.close()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = answer


@pytest.fixture
def front(deployment):
    with Front(deployment.endpoint) as front:
        yield front
        front.shutdown()


@pytest.fixture
def s3(deployment):
    return boto3.client("s3", endpoint_url=deployment.endpoint)


def test_answers_that_ask_for_another_try_fail_nothing(deployment, front):
    db = deployment.start("writer", **front.env).connect()
    db.run(*SHOP)
    front.script += [("PUT .*/staging/", 503, "SlowDown")] * 6 + [("PUT .*/staging/", 400, "RequestTimeout")]
    assert db.ingest("large", pa.table({"id": range(300_000)})) == 300_000
    assert front.script == []
    front.script += [("PUT .*/snapshot/snapshot-", 409, "ConditionalRequestConflict")]
    db.run("INSERT INTO orders VALUES (5, 'bo', 1)", "CALL system.publish()")
    assert front.script == []


def test_empty_variables_count_as_unset(deployment, front):
    empty = dict.fromkeys(["AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_SESSION_TOKEN"], "")
    deployment.start("writer", **front.env, **empty).connect().run(*SHOP)
    assert front.heads
    assert all("/us-east-1/s3/" in head["authorization"] and "x-amz-security-token" not in head for head in front.heads)
    assert "must be a URL" in refusal(deployment, "other", AWS_ENDPOINT_URL_S3="not a url", ASOFDB_CATALOG="")


def test_a_tag_that_is_in_no_file_yet_says_so(deployment):
    db = deployment.start("writer").connect()
    db.run(*SHOP)
    deployment.s3.stop()
    with pytest.raises(Error, match="files of some tables do not show that yet"):
        db.run("CALL system.create_tag('close')")
    deployment.s3.start()
    wait_until(lambda: any(name.endswith("tag-close") for name in deployment.objects("state")), "the tag is written")


def test_an_empty_folder_object_does_not_hold_an_erasure_up(deployment, s3):
    db = deployment.start("writer").connect()
    db.run(*SHOP)
    bucket, _, folder = deployment.prefix.partition("/")
    for name in {name.rpartition("/")[0] for name in deployment.objects() if "/" in name}:
        s3.put_object(Bucket=bucket, Key=f"{folder}/{name}/")
    db.run(ERASE)
    assert db.value("SELECT is_finished FROM system.erasures")
    assert db.rows(TOTALS) == [("anna", 6), ("bo", 7)]


def test_an_erasure_takes_the_old_versions_or_does_not_finish(deployment, front, s3):
    bucket = f"versions-{uuid.uuid4().hex}"
    s3.create_bucket(Bucket=bucket)
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})

    def holding() -> list[str]:
        versions = s3.list_object_versions(Bucket=bucket)["Versions"]
        read = [s3.get_object(Bucket=bucket, Key=own["Key"], VersionId=own["VersionId"]) for own in versions]
        return [own["Key"] for own, found in zip(versions, read, strict=True) if b"zelda" in found["Body"].read()]

    db = deployment.start("writer", **front.env, ASOFDB_WAREHOUSE=f"s3://{bucket}/books").connect()
    db.run(*SHOP)
    assert holding()
    front.script += [(r"GET .*\?versions", 403, "AccessDenied")] * 1000
    with pytest.raises(Error, match="Allow s3:ListBucketVersions"):
        db.run(ERASE)
    assert not db.value("SELECT is_finished FROM system.erasures")
    front.script.clear()
    wait_until(lambda: db.value("SELECT is_finished FROM system.erasures"), "the erasure has finished")
    assert holding() == []
    assert db.rows(TOTALS) == [("anna", 6), ("bo", 7)]
