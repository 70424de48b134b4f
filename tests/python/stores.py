"""An empty warehouse in each kind of object storage. Every client has credentials, and an endpoint on loopback."""

import json
import os
import re
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote

from azure.core.exceptions import ResourceNotFoundError
from azure.storage.blob import ContainerClient
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from pyarrow.fs import FileSelector, FileType, S3FileSystem
from pyiceberg.io.pyarrow import PyArrowFileIO

from peers import skip
from services import AZURE_ACCOUNT, AZURE_KEY, BUCKET


class Request(NamedTuple):
    method: str
    target: str
    body: bytes
    # Their names are in lower case.
    headers: dict[str, str]


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: dict[str, str]


def error(status: int, code: str) -> Answer:
    return Answer(status, f"<Error><Code>{code}</Code></Error>".encode(), {})


class Front(ThreadingHTTPServer):
    """Stands before a service, and gives the errors in `script` to the next requests that match."""

    request_queue_size = 128

    def __init__(self, endpoint: str):
        super().__init__(("127.0.0.1", 0), Passing)
        self.behind, self.script, self.heads = endpoint.partition("://")[2], [], []
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, request: Request) -> Answer:
        with closing(HTTPConnection(self.behind)) as connection:
            connection.request(*request)
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            headers.pop("transfer-encoding", None)
            return Answer(reply.status, reply.read(), headers)


class Passing(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        body, script = self.rfile.read(int(self.headers.get("content-length", 0))), self.server.script
        self.server.heads.append(self.headers)
        if script and re.search(script[0][0], f"{self.command} {self.path}"):
            answer = error(*script.pop(0)[1:])
        else:
            headers = {name.lower(): value for name, value in self.headers.items()}
            answer = self.server.answer(Request(self.command, self.path, body, headers))
        self.send_response_only(answer.status)
        for name, value in ({"content-length": len(answer.body)} | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.body)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = answer


def service(variable: str, title: str) -> str:
    return os.environ.get(variable) or skip(f"This needs {title}, which tests/run fetches and starts.")


class S3(ExitStack):
    """SeaweedFS."""

    # What a request has if it must not replace an object, and if it sends a part of one.
    only_if_new, part = "if-none-match: *", "partNumber="

    def __init__(self, name: str):
        super().__init__()
        self.endpoint, self.prefix = service("ASOFDB_TEST_S3", "SeaweedFS"), f"{BUCKET}/{name}"
        # As --warehouse takes it, as the metadata has it, and as deltalake is given it.
        self.warehouse = self.location = self.delta_location = f"s3://{self.prefix}"
        self.files = S3FileSystem(endpoint_override=self.endpoint, region="us-east-1")
        self.iceberg_settings = {"s3.endpoint": self.endpoint, "s3.region": "us-east-1"}
        self.delta_settings = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ALLOW_HTTP": "true"}

    def env(self, endpoint: str) -> dict[str, str]:
        """For a server that reaches the service at `endpoint`."""
        return {"AWS_ENDPOINT_URL": endpoint}

    def objects(self, under: str) -> list[str]:
        found = self.files.get_file_info(FileSelector(f"{self.prefix}/{under}", allow_not_found=True, recursive=True))
        return [info.path.removeprefix(f"{self.prefix}/") for info in found if info.type == FileType.File]

    def read(self, name: str) -> bytes:
        with self.files.open_input_stream(f"{self.prefix}/{name}", None) as file:
            return file.read()

    def write(self, name: str, content: bytes) -> None:
        with self.files.open_output_stream(f"{self.prefix}/{name}") as file:
            file.write(content)


class Azure(ExitStack):
    """Azurite."""

    only_if_new, part = "if-none-match: *", "comp=block&"

    def __init__(self, name: str):
        super().__init__()
        self.endpoint, container = service("ASOFDB_TEST_AZURE", "Azurite"), name.replace("_", "-")
        self.prefix = f"{container}/books"
        self.warehouse = self.delta_location = f"az://{self.prefix}"
        self.location = f"abfss://{container}@{AZURE_ACCOUNT}.dfs.core.windows.net/books"
        # With this, a client takes only the container and the path from a location, and not the host.
        connection = f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={self.endpoint}/{AZURE_ACCOUNT}"
        self.container = self.enter_context(ContainerClient.from_connection_string(connection, container))
        self.container.create_container()
        self.callback(self.container.delete_container)
        self.iceberg_settings = {
            "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO",
            "adls.connection-string": connection,
        }
        self.delta_settings = self.env(self.endpoint) | {"AZURE_ALLOW_HTTP": "true"}

    def env(self, endpoint: str) -> dict[str, str]:
        return {
            "AZURE_STORAGE_ACCOUNT_NAME": AZURE_ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY,
            "AZURE_STORAGE_ENDPOINT": f"{endpoint}/{AZURE_ACCOUNT}",
        }

    def objects(self, under: str) -> list[str]:
        names = self.container.list_blob_names(name_starts_with=os.path.join("books", under, ""))
        return [name.removeprefix("books/") for name in names]

    def read(self, name: str) -> bytes:
        try:
            return self.container.download_blob(f"books/{name}").readall()
        except ResourceNotFoundError as cause:
            raise FileNotFoundError(name) from cause

    def write(self, name: str, content: bytes) -> None:
        self.container.upload_blob(f"books/{name}", content, overwrite=True)


class GoogleAsS3(Front):
    """Google's XML API is S3's, but for the credentials and the names of some headers."""

    def answer(self, request: Request) -> Answer:
        headers = {name: value for name, value in request.headers.items() if name in ["range", "content-type"]}
        if request.headers.get("x-goog-if-generation-match") == "0":
            headers["if-none-match"] = "*"
        if source := request.headers.get("x-goog-copy-source"):
            headers["x-amz-copy-source"] = quote(unquote(source))
        path, mark, query = request.target.partition("?")
        # A signature needs S3's spelling of the URL.
        target = quote(unquote(path)) + mark + query.replace("%7E", "~")
        signed = AWSRequest(request.method, f"http://{self.behind}{target}", headers, request.body)
        S3SigV4Auth(Credentials("test", "test"), "s3", "us-east-1").add_auth(signed)
        return super().answer(Request(request.method, target, request.body, dict(signed.headers)))


class GoogleAsS3IO(PyArrowFileIO):
    """Has PyIceberg look for gs:// in SeaweedFS."""

    @staticmethod
    def parse_location(location: str, *rest):
        return PyArrowFileIO.parse_location(location.replace("gs://", "s3://", 1), *rest)


class Google(S3):
    """SeaweedFS behind a front, since the emulators serve too little of the XML API. Readers go round the front."""

    only_if_new = "x-goog-if-generation-match: 0"

    def __init__(self, name: str):
        super().__init__(name)
        self.endpoint = self.enter_context(GoogleAsS3(self.endpoint)).endpoint
        self.warehouse = self.location = f"gs://{self.prefix}"
        self.iceberg_settings["py-io-impl"] = "stores.GoogleAsS3IO"

    def env(self, endpoint: str) -> dict[str, str]:
        key = dict.fromkeys(["private_key", "private_key_id", "client_email"], "") | {"disable_oauth": True}
        return {"GOOGLE_BASE_URL": endpoint, "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(key)}


STORES = {"s3": S3, "azure": Azure, "google": Google}
