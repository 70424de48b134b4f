"""Old versions in Azure and Google Cloud, on fronts that answer as the two APIs are documented."""

import itertools
import threading
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from adbc_driver_manager import Error

from harness import asofdb, wait_until
from stores import Answer, Front, Request, error
from test_cloud import ERASE, SHOP, TOTALS, on
from traces import contents

pytestmark = on("azure", "google")
PAGE = 3


class Version(NamedTuple):
    key: str
    id: str


def xml(**fields) -> str:
    return "".join(f"<{name}>{value}</{name}>" for name, value in fields.items() if value is not None)


class Versioning(Front):
    """Keeps all that is put as a version. The service behind it has the current ones."""

    def __init__(self, deployment):
        super().__init__(deployment.store.endpoint)
        self.deployment, self.env = deployment, deployment.store.env(self.endpoint)
        self.bucket, _, self.folder = deployment.store.prefix.partition("/")
        self.versions, self.latest, self.numbers, self.lock = {}, {}, itertools.count(1), threading.Lock()
        self.later_pages, self.current_removals = 0, []

    def keep(self, key: str, content: bytes) -> Version:
        with self.lock:
            version = self.latest[key] = Version(key, self.id_format.format(next(self.numbers)))
            self.versions[version] = content
        return version

    def current(self) -> set[Version]:
        return {self.latest.get(f"{self.folder}/{name}") for name in self.deployment.objects()}

    def holding(self, value: bytes) -> list[Version]:
        return [version for version, content in self.versions.copy().items() if value in contents(content)]

    def page(self, prefix: str, after: Version | None) -> tuple[dict[Version, bool], Version | None]:
        """Versions with whether each is current, and the last of them if more follow."""
        self.later_pages += after is not None
        rest = sorted(own for own in self.versions.copy() if own.key.startswith(prefix) and own > (after or ()))
        current = self.current()
        return {own: own in current for own in rest[:PAGE]}, rest[PAGE - 1] if rest[PAGE:] else None

    def answer(self, request: Request) -> Answer:
        url = urlsplit(request.target)
        key, query = unquote(url.path).partition(f"/{self.bucket}/")[2], dict(parse_qsl(url.query))
        if request.method == "GET" and (listing := self.listing(request, query)):
            return listing
        if request.method == "DELETE" and self.parameter in query:
            version = Version(key, query[self.parameter])
            if version == self.latest.get(key) and version in self.current():
                self.current_removals.append(version)
                return error(403, "OperationNotAllowedOnRootBlob")
            return error(404, "NotFound") if self.versions.pop(version, None) is None else Answer(self.removed, b"", {})
        answer = super().answer(request)
        if request.method == "PUT" and answer.status < 300:
            answer.headers[self.header] = self.keep(key, request.body).id
        return answer


class AzureVersioning(Versioning):
    header, parameter, removed, id_format = "x-ms-version-id", "versionid", 202, "2026-01-01T00:00:00.{:07}Z"
    listing_pattern, right = "GET .*include=versions", "deleteBlobVersion"

    def listing(self, request: Request, query: dict[str, str]) -> Answer | None:
        if (query.get("restype"), query.get("comp"), query.get("include")) != ("container", "list", "versions"):
            return None
        # Azurite checks the signature.
        if (checked := Front.answer(self, request)).status != 200:
            return checked
        # A page may be empty though more follow. The first always is here.
        blobs, marker = "", "2!+/=!"
        if "marker" in query:
            found, last = self.page(query.get("prefix", ""), Version(*query["marker"].split("!")[-2:]))
            marker = f"2!{last.key}!{last.id}" if last else ""
            for own, is_current in found.items():
                fields = xml(Name=own.key, VersionId=own.id, IsCurrentVersion="true" if is_current else None)
                blobs += xml(Blob=fields + xml(Properties=xml(BlobType="BlockBlob")) + "<OrMetadata />")
        body = xml(Prefix=query.get("prefix"), Marker=query.get("marker"), Blobs=blobs)
        body += xml(NextMarker=marker) if marker else "<NextMarker />"
        root = f'<EnumerationResults ContainerName="{self.bucket}">{body}</EnumerationResults>'
        return Answer(200, f'\ufeff<?xml version="1.0" encoding="utf-8"?>{root}'.encode(), {})


class GoogleVersioning(Versioning):
    header, parameter, removed, id_format = "x-goog-generation", "generation", 204, "1767225600{:06}"
    listing_pattern, right = "GET .*versions=true", "storage.objects.list and storage.objects.delete"

    def listing(self, _: Request, query: dict[str, str]) -> Answer | None:
        if query.get("versions") != "true":
            return None
        # With no generation, the page begins after all of that key's.
        after = Version(query["marker"], query.get("generation-marker", "~")) if "marker" in query else None
        found, last = self.page(query.get("prefix", ""), after)
        body = xml(Name=self.bucket, Prefix=query.get("prefix"), Marker=query.get("marker", ""))
        body += xml(NextMarker=last.key, NextGenerationMarker=last.id) if last else ""
        body += xml(IsTruncated="true" if last else "false")
        for own, is_current in found.items():
            body += xml(Version=xml(Key=own.key, Generation=own.id, MetaGeneration=1, IsLatest=str(is_current).lower()))
        root = f"<ListBucketResult xmlns='http://doc.s3.amazonaws.com/2006-03-01'>{body}</ListBucketResult>"
        return Answer(200, f"<?xml version='1.0' encoding='UTF-8'?>{root}".encode(), {})


@pytest.fixture
def front(deployment):
    with {"azure": AzureVersioning, "google": GoogleVersioning}[deployment.kind](deployment) as front:
        yield front
    assert front.current_removals == []


def test_an_erasure_takes_the_old_versions_of_every_page_and_no_others(deployment, front):
    server = deployment.start("writer", **front.env)
    db = server.connect()
    db.run(*SHOP)
    assert front.holding(b"zelda")
    # One key's versions fill several pages.
    for _ in range(3 * PAGE):
        front.keep(f"{front.folder}/staging/gone.parquet", b"zelda")
    neighbour = front.keep(f"{front.folder}-other/gone.parquet", b"zelda")
    db.run(ERASE)
    assert db.value("SELECT is_finished FROM system.erasures")
    assert front.holding(b"zelda") == [neighbour]
    assert front.later_pages > 3
    assert db.rows(TOTALS) == [("anna", 6), ("bo", 7)]
    asofdb("verify", "--data", server.data)


@pytest.mark.parametrize("refused", ["listing", "second page", "removal"])
def test_an_erasure_does_not_finish_while_old_versions_are_out_of_its_reach(deployment, front, refused):
    db = deployment.start("writer", **front.env).connect()
    db.run(*SHOP)
    pattern = {
        "listing": front.listing_pattern,
        "second page": f"{front.listing_pattern}.*&marker=",
        "removal": rf"DELETE .*\?{front.parameter}=",
    }[refused]
    front.script += [(pattern, 403, "AccessDenied")] * 10_000
    with pytest.raises(Error, match=f"Allow {front.right}"):
        db.run(ERASE)
    assert front.holding(b"zelda")
    assert not db.value("SELECT is_finished FROM system.erasures")
    front.script.clear()
    wait_until(lambda: db.value("SELECT is_finished FROM system.erasures"), "the erasure has finished")
    assert front.holding(b"zelda") == []
