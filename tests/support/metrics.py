"""Reads /metrics with Prometheus's own parser."""

from urllib.request import ProxyHandler, Request, build_opener

from prometheus_client.parser import text_string_to_metric_families


class Samples:
    def __init__(self, text, prefix="farspan"):
        self._prefix = prefix
        self._samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    @classmethod
    def fetch(cls, http_url, api_key=None):
        request = Request(f"{http_url}/metrics", headers={"Authorization": f"Bearer {api_key}"} if api_key else {})
        with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
            return cls(response.read().decode())

    def by(self, label, name):
        return {sample.labels[label]: sample.value for sample in self._named(name)}

    def rows(self, name, *labels):
        return {tuple(sample.labels[label] for label in labels): sample.value for sample in self._named(name)}

    def total(self, name):
        assert self._named(name), f"there is no {name}"
        return sum(sample.value for sample in self._named(name))

    def _named(self, name):
        return [sample for sample in self._samples if sample.name == f"{self._prefix}:{name}"]
