"""The manifests against the real command line, and against each other."""

import subprocess
from pathlib import Path

import pytest
import yaml

from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import parse_command_line

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.mark.parametrize("name", ["gateway", "preprocessor", "parser", "worker"])
def test_a_pods_settings_parse_and_its_ports_agree(tmp_path, name):
    kustomization = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())
    texts = [(DEPLOY / "kubernetes" / file).read_text() for file in kustomization["resources"]]
    objects = [item for text in texts for item in yaml.safe_load_all(text)]
    services = {item["metadata"]["name"]: item["spec"] for item in objects if item["kind"] == "Service"}
    (pod,) = [
        item["spec"]["template"] for item in objects if item["metadata"]["name"] == name and "template" in item["spec"]
    ]
    (container,) = pod["spec"]["containers"]

    subprocess.run([DEPLOY / "write-secrets", tmp_path, "redis:6379"], check=True)
    mounted = {item["key"] for item in pod["spec"]["volumes"][0]["secret"]["items"]}
    for path in tmp_path.iterdir():
        if path.name not in mounted:
            path.unlink()
    literals = kustomization["configMapGenerator"][0]["literals"]
    environ = dict(line.replace("/run/farspan", str(tmp_path)).split("=") for line in literals)
    args = parse_command_line(COMMANDS, container["args"], environ)[1]

    def addresses(service):
        return {f"{service}:{port['port']}" for port in services[service]["ports"]}

    ports = {args.port, args.grpc_port} if name == "gateway" else {int(args.listen.rpartition(":")[2])}
    assert args.service_secret and addresses(name) == {f"{name}:{port}" for port in ports}
    assert services[name]["selector"] == pod["metadata"]["labels"]
    probes = [probe for key, probe in container.items() if key.endswith("Probe")]
    assert probes and {way["port"] for probe in probes for way in probe.values() if isinstance(way, dict)} <= ports
    if name == "gateway":
        assert args.api_key and {args.redis_url.rpartition("@")[2]} == addresses("redis")
        assert {args.preprocessor_address, args.parser_address} == addresses("preprocessor") | addresses("parser")
    if name in ("gateway", "worker"):
        assert pod["spec"]["terminationGracePeriodSeconds"] > args.shutdown_timeout


@pytest.mark.parametrize("name", ["worker", "multi-node-worker"])
def test_a_pod_that_takes_gpus_cannot_serve_on_the_cpu(name):
    stateful_set = next(yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text()))
    (container,) = stateful_set["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"]
    assert parse_command_line(COMMANDS, container["args"], {"FARSPAN_SERVICE_SECRET": "x" * 32})[1].device == "cuda"
