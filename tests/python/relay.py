"""A loopback port that passes a client's bytes on to a server, so that a test can cut the socket between them."""

import socket
from contextlib import suppress
from threading import Thread

from adbc_driver_manager import Error

from harness import Client, Server, wait_until


def pump(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while received := source.recv(1 << 16):
            sink.sendall(received)


class Relay:
    def __init__(self, server: Server):
        self.server = server
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.sockets: list[socket.socket] = []
        self.clients: list[Client] = []

    def __enter__(self):
        Thread(target=self.serve, daemon=True).start()
        return self

    def __exit__(self, *_):
        for client in self.clients:
            client.adbc.close()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.cut()

    def serve(self) -> None:
        with suppress(OSError):
            while near := self.listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", int(self.server.url.rpartition(":")[2])))
                self.sockets += [near, far]
                for ends in (near, far), (far, near):
                    Thread(target=pump, args=ends, daemon=True).start()

    def connect(self, token: str) -> Client:
        self.clients.append(Client(f"grpc://127.0.0.1:{self.listener.getsockname()[1]}", self.server.bearer(token)))
        return self.clients[-1]

    def cut(self) -> None:
        while self.sockets:
            with self.sockets.pop() as end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def ask(client: Client, sql: str):
        """The value, once the client has a new socket."""
        answers = []

        def is_answered() -> bool:
            try:
                answers.append(client.value(sql))
            except Error as error:
                if "Unavailable" not in str(error):
                    raise
            return bool(answers)

        wait_until(is_answered, "the client to connect again")
        return answers[0]
