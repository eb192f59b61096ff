"""The dashboard against a loaded gateway's metrics, and the files that lead Grafana to them."""

import json
import re
from collections import defaultdict
from pathlib import Path

import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from farspan.protos.v1.worker_pb2 import TierStats, TransferStats
from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import parse_command_line
from tests.support.byte_tokenizer import END, write_byte_tokenizer
from tests.support.scripted import scripted_stack

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
PROVISIONING = "/etc/grafana/provisioning"


def mounted(service, path):
    """Our file that the service's container sees at `path`."""
    volumes = [volume.split(":")[:2] for volume in SERVICES[service]["volumes"]]
    (found,) = [ROOT / (source + path.removeprefix(target)) for source, target in volumes if path.startswith(target)]
    return found


def dashboard():
    path = SERVICES["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    (provider,) = yaml.safe_load(mounted("grafana", f"{PROVISIONING}/dashboards/provider.yml").read_text())["providers"]
    assert provider["options"]["path"] == path.rpartition("/")[0]
    return json.loads(mounted("grafana", path).read_text())


def test_grafana_reads_prometheus_which_scrapes_the_gateways_keyless_port():
    prometheus = yaml.safe_load(mounted("prometheus", "/etc/prometheus/prometheus.yml").read_text())
    _, gateway = parse_command_line(COMMANDS, SERVICES["gateway"]["command"], {})
    assert prometheus["scrape_configs"][0]["static_configs"] == [{"targets": [f"gateway:{gateway.metrics_port}"]}]
    assert str(gateway.metrics_port) not in str(SERVICES["gateway"]["ports"])
    sources = yaml.safe_load(mounted("grafana", f"{PROVISIONING}/datasources/prometheus.yml").read_text())
    (source,) = sources["datasources"]
    assert source["url"] == f"http://prometheus:{SERVICES['prometheus']['ports'][0].rpartition(':')[2]}"
    assert source["jsonData"]["timeInterval"] == prometheus["global"]["scrape_interval"]


async def test_each_query_names_series_and_labels_that_a_loaded_gateway_exports(tmp_path):
    async with scripted_stack(write_byte_tokenizer(tmp_path)) as stack:
        stack.worker.script = [*b"abc", END]
        for prompt, status in (("hello", 200), (None, 400)):
            async with stack.http.post("/v1/completions", json={"prompt": prompt}) as response:
                assert response.status == status
        (worker,) = stack.gateway.pipeline.workers
        worker.stats.tiers.CopyFrom(TierStats(num_host_blocks=1))  # as if it offloaded, and had a transport
        worker.stats.transfers.CopyFrom(TransferStats(num_pulls=1))
        text = generate_latest(stack.gateway).decode()
    labels = defaultdict(set)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels[sample.name] |= sample.labels.keys()

    board = dashboard()
    targets = [target for panel in board["panels"] if panel["type"] != "row" for target in panel["targets"]]
    queries = [(target["expr"], target["legendFormat"]) for target in targets]
    queries += [(it["query"], "") for it in board["templating"]["list"] if it["type"] == "query"]
    assert len(queries) > 30
    for query, legend in queries:
        names = re.findall(r"\w+:\w+", query)
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        assert names and set(re.findall(r"{{(\w+)}}", legend)) <= grouped, query
        for name in names:
            assert name in labels and grouped | set(re.findall(r"(\w+)=", query)) <= labels[name], query
