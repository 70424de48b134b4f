"""Runs a command with PostgreSQL, SeaweedFS and Azurite on loopback, for the tests that need them.

The command finds them in ASOFDB_TEST_POSTGRES, ASOFDB_TEST_S3 and ASOFDB_TEST_AZURE. One that peers.py does not find
is left out, and the tests that need it say that they are skipped.
"""

import base64
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from pyarrow.fs import S3FileSystem

from peers import PEERS

BUCKET = "tests"
# No S3 client may look for a developer's credentials, or leave this machine.
AWS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
AZURE_ACCOUNT, AZURE_KEY = "asofdbtests", base64.b64encode(b"a key for the tests").decode()
START_SECONDS_MAX = 120


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def start(stack, command, log, stop=signal.SIGKILL, **options):
    output = stack.enter_context(log.open("w"))
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=log.parent, **options
    )
    stack.callback(process.wait)
    stack.callback(process.send_signal, stop)
    return process


def wait_until(is_ready, process, log):
    deadline = time.monotonic() + START_SECONDS_MAX
    while not is_ready():
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"{process.args[0]} did not start:\n{log.read_text()[-4000:]}")
        time.sleep(0.1)


def start_postgres(stack, initdb):
    programs = initdb.resolve().parent
    folder, [port] = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="asofdb-postgres-"))), free_ports(1)
    # It refuses to run as root.
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    if user:
        shutil.chown(folder, **user)
    data, log = folder / "data", folder / "log"
    create = [
        programs / "initdb",
        "--no-sync",
        "--auth=trust",
        "--username=asofdb",
        "--encoding=UTF8",
        "--locale=C",
        data,
    ]
    subprocess.run(create, check=True, stdout=subprocess.DEVNULL, cwd=folder, **user)
    settings = ["listen_addresses=127.0.0.1", f"port={port}", "unix_socket_directories=", "max_connections=300"]
    # It never crashes here, and a sync can wait for all that other tests have written to the disk.
    settings.append("fsync=off")
    command = [programs / "postgres", "-D", data, *(f"--{setting}" for setting in settings)]
    process = start(stack, command, log, signal.SIGQUIT, **user)
    ask = [programs / "pg_isready", "--quiet", "--host=127.0.0.1", f"--port={port}"]
    wait_until(lambda: subprocess.run(ask).returncode == 0, process, log)
    return f"postgres://asofdb@127.0.0.1:{port}"


def start_s3(stack, weed):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="asofdb-s3-")))
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ["s3", "master", "volume", "filer"] for kind in ["", ".grpc"]]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    process = start(stack, [weed, "server", *(f"-{name}={value}" for name, value in flags.items())], folder / "log")
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    files = S3FileSystem(endpoint_override=endpoint, region=AWS["AWS_REGION"], allow_bucket_creation=True)

    def takes_a_file():
        try:
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            files.create_dir(BUCKET)
            with files.open_output_stream(f"{BUCKET}/ready") as file:
                file.write(b"ready")
        except OSError:
            return False
        return True

    wait_until(takes_a_file, process, folder / "log")
    return endpoint


def start_azure(stack, modules):
    folder, [port] = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="asofdb-azure-"))), free_ports(1)
    command = ["node", modules / "azurite/dist/src/blob/main.js", "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--silent", "--blobKeepAliveTimeout", "600"]
    # Azure's client library is often newer than Azurite.
    command.append("--skipApiVersionCheck")
    log = folder / "log"
    process = start(stack, command, log, env=os.environ | {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"})
    wait_until(lambda: "successfully listens" in log.read_text(), process, log)
    return f"http://127.0.0.1:{port}"


# Each peer that is a service, the variable that tells where it is, and how to start it.
SERVICES = [
    ("postgresql", "ASOFDB_TEST_POSTGRES", start_postgres),
    ("seaweedfs", "ASOFDB_TEST_S3", start_s3),
    ("azurite", "ASOFDB_TEST_AZURE", start_azure),
]


def main():
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ |= AWS
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        for peer, variable, start_service in SERVICES:
            if found := PEERS[peer].find():
                os.environ[variable] = start_service(stack, *found)
        return subprocess.run(sys.argv[1:]).returncode


if __name__ == "__main__":
    sys.exit(main())
