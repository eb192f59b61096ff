"""The manifests against the real command line, and against each other."""

import re
import subprocess
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import yaml

from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import parse_command_line

DEPLOY = Path(__file__).parents[2] / "deploy"
PREFILL = "disaggregated/prefill-worker"


@pytest.mark.parametrize("name", ["gateway", "preprocessor", "parser", "worker", "prefill-worker"])
def test_a_pods_settings_parse_and_its_ports_agree(tmp_path, name):
    kustomization = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())
    texts = [(DEPLOY / "kubernetes" / file).read_text() for file in (*kustomization["resources"], f"{PREFILL}.yaml")]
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
        assert pod["metadata"]["annotations"]["prometheus.io/port"] == str(args.metrics_port)
        assert args.api_key and {args.redis_url.rpartition("@")[2]} == addresses("redis")
        assert {args.preprocessor_address, args.parser_address} == addresses("preprocessor") | addresses("parser")
    if name in ("gateway", "worker", "prefill-worker"):
        assert pod["spec"]["terminationGracePeriodSeconds"] > args.shutdown_timeout


@pytest.mark.parametrize("name", ["worker", "multi-node-worker", PREFILL])
def test_a_pod_that_takes_gpus_cannot_serve_on_the_cpu(name):
    stateful_set = next(yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text()))
    (container,) = stateful_set["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"]
    assert parse_command_line(COMMANDS, container["args"], {"FARSPAN_SERVICE_SECRET": "x" * 32})[1].device == "cuda"


def pod_of(name):
    return next(yaml.safe_load_all((DEPLOY / f"kubernetes/{name}.yaml").read_text()))


@pytest.mark.parametrize("name", ["worker", "multi-node-worker", PREFILL])
@pytest.mark.parametrize(("pod_ip", "address"), [("10.0.0.7", "10.0.0.7:50052"), ("fd00::7", "[fd00::7]:50052")])
def test_a_worker_advertises_its_pods_address(name, pod_ip, address):
    (container,) = pod_of(name)["spec"]["template"]["spec"]["containers"]
    argv = [word.replace("$(POD_IP)", pod_ip) for word in container["args"]]
    assert parse_command_line(COMMANDS, argv, {})[1].advertise_address == address


def patched(item, patches):
    for patch in patches:
        target = patch["target"]
        if re.fullmatch(target["kind"], item["kind"]) and re.fullmatch(target["name"], item["metadata"]["name"]):
            for change in yaml.safe_load(patch["patch"]):
                *way, last = [int(key) if key.isdecimal() else key for key in change["path"].split("/")[1:]]
                parent = reduce(getitem, way, item)
                if change["op"] == "remove":
                    del parent[last]
                elif last == "-":
                    parent.append(change["value"])
                else:
                    parent[last] = change["value"]
    return item


@pytest.mark.parametrize("name", ["gateway", "preprocessor", "parser", "worker", "multi-node-worker", PREFILL])
def test_with_the_tls_component_a_pod_and_its_probes_have_the_certificates(name):
    component = yaml.safe_load((DEPLOY / "kubernetes/tls/kustomization.yaml").read_text())
    environ = dict(line.split("=") for line in component["configMapGenerator"][0]["literals"])
    pod = patched(pod_of(name), component["patches"])["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    args, mount = parse_command_line(COMMANDS, container["args"], environ)[1], container["volumeMounts"][-1]
    files = args.service_ssl_certfile, args.service_ssl_keyfile, args.service_ssl_ca_certs
    assert {str(Path(file).parent) for file in files} == {mount["mountPath"]} and args.service_ssl_server_name
    assert mount["name"] == pod["volumes"][-1]["name"]
    for probe in [probe for key, probe in container.items() if key.endswith("Probe") and name != "gateway"]:
        health = parse_command_line(COMMANDS, probe["exec"]["command"][1:], environ)[1]
        assert "grpc" not in probe and health.service_ssl and health.service_ssl_certfile == files[0]
        assert health.address == args.listen.replace("0.0.0.0", "127.0.0.1")


def test_the_disaggregated_component_gives_every_worker_a_role():
    component = yaml.safe_load((DEPLOY / "kubernetes/disaggregated/kustomization.yaml").read_text())
    assert [f"disaggregated/{file}" for file in component["resources"]] == [f"{PREFILL}.yaml"]
    for name, role in {"worker": "decode", "multi-node-worker": "decode", PREFILL: "prefill"}.items():
        (container,) = patched(pod_of(name), component["patches"])["spec"]["template"]["spec"]["containers"]
        assert parse_command_line(COMMANDS, container["args"], {})[1].role == role
