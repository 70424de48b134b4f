"""A real Kafka broker on loopback, and Debezium in Kafka Connect."""

import json
import os
import socket
import subprocess
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from harness import DEADLINE_SECONDS, Certificate, wait_until
from origin import PASSWORD, Origin
from peers import need
from services import free_ports

USER = "reader"


def java(peer: str, *arguments) -> list:
    [program, _], jars = need("jdk"), os.pathsep.join(map(str, need(peer)))
    return [program, "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", jars, *arguments]


def properties(path: Path, settings: dict) -> Path:
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    return path


class Broker(ExitStack):
    """`address` is open to all, and `secured` needs TLS and a password."""

    def __init__(self, certificate: Certificate):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="asofdb-kafka-")))
        self.address, self.secured, controller = (f"127.0.0.1:{port}" for port in free_ports(3))
        keys = self.folder / "keys.pem"
        key = subprocess.run([*need("openssl"), "pkey", "-in", certificate.key], check=True, capture_output=True)
        keys.write_bytes(key.stdout + certificate.chain.read_bytes())
        logins = "listener.name.secured.{}.sasl.jaas.config"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "listeners": f"OPEN://{self.address},SECURED://{self.secured},CONTROLLER://{controller}",
            "listener.security.protocol.map": "OPEN:PLAINTEXT,SECURED:SASL_SSL,CONTROLLER:PLAINTEXT",
            "inter.broker.listener.name": "OPEN",
            "controller.listener.names": "CONTROLLER",
            "log.dirs": self.folder / "data",
            "auto.create.topics.enable": "false",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": keys,
            "sasl.enabled.mechanisms": "SCRAM-SHA-512,PLAIN",
            logins.format("scram-sha-512"): "org.apache.kafka.common.security.scram.ScramLoginModule required;",
            logins.format("plain"): (
                f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
            ),
            "transaction.state.log.min.isr": 1,
        }
        for log in ["offsets.topic", "transaction.state.log"]:
            settings |= {f"{log}.replication.factor": 1, f"{log}.num.partitions": 1}
        self.settings, self.process = properties(self.folder / "kafka.properties", settings), None
        login = f"SCRAM-SHA-512=[name={USER},password={PASSWORD}]"
        prepare = ["format", "--cluster-id=asofdb-tests-cluster-A", "--config", self.settings, "--add-scram", login]
        subprocess.run(java("kafka", "kafka.tools.StorageTool", *prepare), check=True, capture_output=True)
        self.callback(self.kill)
        self.start()

    def start(self) -> None:
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(java("kafka", "kafka.Kafka", self.settings), stdout=log, stderr=log)

        def listens() -> bool:
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", int(self.address.rpartition(":")[2]))) == 0

        wait_until(listens, "Kafka listens")
        self.admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})
        wait_until(lambda: self.admin.list_topics(timeout=DEADLINE_SECONDS).brokers, "Kafka is ready")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def producer(self, **settings) -> Producer:
        return Producer({"bootstrap.servers": self.address} | {k.replace("_", "."): v for k, v in settings.items()})


class Topic:
    def __init__(self, broker: Broker, partitions: int = 1, name: str | None = None):
        self.broker, self.name = broker, name or f"topic-{uuid.uuid4().hex}"
        self.create(partitions)

    def create(self, partitions: int) -> None:
        self.broker.admin.create_topics([NewTopic(self.name, partitions)])[self.name].result()
        self.wait_for(partitions)

    def wait_for(self, partitions: int) -> None:
        def is_ready() -> bool:
            return len(self.broker.admin.list_topics(self.name, timeout=5).topics[self.name].partitions) == partitions

        wait_until(is_ready, "the topic has its partitions")

    def grow_to(self, partitions: int) -> None:
        self.broker.admin.create_partitions([NewPartitions(self.name, partitions)])[self.name].result()
        self.wait_for(partitions)

    def delete(self) -> None:
        self.broker.admin.delete_topics([self.name])[self.name].result()
        self.wait_for(0)

    def delete_before(self, offset: int) -> None:
        [done] = self.broker.admin.delete_records([TopicPartition(self.name, 0, offset)]).values()
        done.result()

    def send(self, *values, producer: Producer | None = None, **about) -> None:
        """A dict goes as JSON."""
        producer, failures = self.broker.producer(enable_idempotence=True) if producer is None else producer, []
        for value in values:
            data = json.dumps(value) if isinstance(value, dict) else value
            producer.produce(self.name, data, on_delivery=lambda error, _: failures.append(error), **about)
        assert producer.flush(DEADLINE_SECONDS) == 0
        assert not any(failures)

    def source(self, register: str = "t", options: str = "", address: str | None = None) -> str:
        """The statement that follows it as `erp`, the name that `origin.catch_up` waits for."""
        rest = f"WITH ({options})" if options else ""
        return (
            f"CREATE SOURCE erp FROM KAFKA '{address or self.broker.address}' "
            f"TOPIC '{self.name}' INTO {register} {rest}"
        )


class Debezium(ExitStack):
    """Sends a database's changes to the topics `with.public.*`, which have schemas, and `without.public.*`."""

    def __init__(self, broker: Broker, origin: Origin):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="asofdb-debezium-")))
        converter = "org.apache.kafka.connect.json.JsonConverter"
        worker = {
            "bootstrap.servers": broker.address,
            "listeners": f"http://127.0.0.1:{free_ports(1)[0]}",
            "offset.storage.file.filename": folder / "offsets",
            "plugin.discovery": "service_load",
            "key.converter": converter,
            "value.converter": converter,
        }
        files = [properties(folder / "worker.properties", worker)]
        for name, has_schemas in [("with", "true"), ("without", "false")]:
            connector = {
                "name": name,
                "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
                "plugin.name": "pgoutput",
                "database.hostname": "127.0.0.1",
                "database.port": origin.cluster.port,
                "database.user": "root",
                "database.dbname": origin.database,
                "slot.name": f"{origin.database}_{name}",
                "publication.name": f"debezium_{name}",
                "topic.prefix": name,
                "skipped.operations": "none",
                "value.converter": converter,
                "value.converter.schemas.enable": has_schemas,
            }
            files.append(properties(folder / f"{name}.properties", connector))
        process = subprocess.Popen(java("debezium", "org.apache.kafka.connect.cli.ConnectStandalone", *files))
        self.callback(process.wait)
        self.callback(process.kill)
