"""A prefill and a decode server, called as a router calls them."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor, as_completed

from nodes import Node, free_port
from scrape import Scrape


def poll(condition):
    assert any(condition() for _ in range(100_000))


def is_empty(server):
    return all(load["num_reqs"] + load["num_tokens"] == 0 for load in server.call("/get_load"))


class Pair(contextlib.ExitStack):
    def __init__(self, *flags, env=None):
        super().__init__()
        self.flags = [*flags, "--enable-metrics", "--disaggregation-bootstrap-port", free_port()]
        self.bootstrap = {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.flags[-1]}
        self.env = env
        self.rooms = itertools.count(2**63 - 1, -1)
        self.pool = self.enter_context(ThreadPoolExecutor(64))

    def start(self, role, *flags, **options):
        node = Node(*self.flags, "--disaggregation-mode", role, *flags, env=self.env, **options)
        self.callback(node.process.wait)
        self.callback(node.process.kill)
        setattr(self, role, node)
        return node

    def start_both(self, prefill="", decode=""):
        for node in [
            self.start("prefill", *prefill.split()),
            self.start("decode", *decode.split()),
        ]:
            node.await_ready()
        return self

    def addressed(self, body):
        return body | self.bootstrap | {"bootstrap_room": next(self.rooms)}

    def send(self, server, body, status=200):
        return self.pool.submit(server.call, "/generate", body, status)

    def call(self, body, status=200):
        """Gives both replies."""
        body = self.addressed(body)
        sent = [self.send(server, body, status) for server in [self.prefill, self.decode]]
        for reply in as_completed(sent):
            reply.result()  # The first failure is the cause of the other.
        return [reply.result() for reply in sent]

    def await_gauge(self, server, name, value):
        poll(lambda: Scrape(server)(name) == value)
