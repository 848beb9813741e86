"""/metrics, as Prometheus's own client parses it."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, server):
        with server.open("/metrics") as response:
            assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
            families = text_string_to_metric_families(response.read().decode())
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        named = [sample for sample in self.samples if sample.name == "sglang:" + name]
        assert named, name
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())
