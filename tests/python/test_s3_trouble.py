"""S3 as its documentation says that it can be: busy, slow, with folder objects and with versions."""

import uuid

import boto3
import pyarrow as pa
import pytest
from adbc_driver_manager import Error

from harness import wait_until
from stores import Front
from test_cloud import ERASE, SHOP, TOTALS, refusal


@pytest.fixture
def front(deployment):
    with Front(deployment.store.endpoint) as front:
        front.env = deployment.store.env(front.endpoint)
        yield front


@pytest.fixture
def s3(deployment):
    return boto3.client("s3", endpoint_url=deployment.store.endpoint)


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
    deployment.storage.stop()
    with pytest.raises(Error, match="files of some tables do not show that yet"):
        db.run("CALL system.create_tag('close')")
    deployment.storage.start()
    wait_until(lambda: any(name.endswith("tag-close") for name in deployment.objects("state")), "the tag is written")


def test_an_empty_folder_object_does_not_hold_an_erasure_up(deployment, s3):
    db = deployment.start("writer").connect()
    db.run(*SHOP)
    bucket, _, folder = deployment.store.prefix.partition("/")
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


def test_a_publication_asks_for_no_more_with_many_tags(deployment, front):
    db = deployment.start("writer", **front.env).connect()
    db.run(
        "CREATE TABLE e (k INT NOT NULL) WITH ('freshness' = '1 day')",
        "CREATE STATE TABLE s PRIMARY KEY (k) WITH ('freshness' = '1 day', 'expose' = 'iceberg') AS SELECT k FROM e",
    )

    def fewest_requests() -> int:
        """Some publications compact, too."""
        counts = []
        for _ in range(4):
            before = len(front.heads)
            db.run("INSERT INTO e SELECT count(*) FROM e", "CALL system.publish()")
            counts.append(len(front.heads) - before)
        return min(counts)

    with_none = fewest_requests()
    for tag in range(20):
        db.run("INSERT INTO e SELECT count(*) FROM e", f"CALL system.create_tag('t{tag}')")
    assert fewest_requests() < with_none + 10
