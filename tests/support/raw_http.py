"""Requests on bare sockets, for tests that decide when to read and when to hang up."""

import json
import socket

ENDLESS = {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 90_000}}
IDLE = {"num_reqs": 0, "num_tokens": 0}


def request_for(body, path="/generate"):
    data = json.dumps(body).encode()
    head = b"POST %b HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (path.encode(), len(data)) + data


def send(server, body, path="/generate"):
    """Opens a connection and sends a request, without reading the reply."""
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(request_for(body, path))
    return connection


def read_json(connection):
    with connection, connection.makefile("rb") as file:
        head = b"".join(iter(file.readline, b"\r\n"))
        return json.loads(file.read(int(head.split(b"Content-Length: ")[1].split()[0])))
