import pytest

from farspan.common.errors import StartupError
from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.commands.serve import services_of
from farspan.services.cli.flags import parse_command_line
from farspan.services.supervisor.resources import split_cores, split_gpus, usable_cores


@pytest.mark.parametrize("num_cores", [1, 2, 7, 64])
@pytest.mark.parametrize("num_workers", [2, 3, 8])
def test_every_core_is_used_and_shared_only_when_there_are_too_few(num_cores, num_workers):
    cores = list(range(10, 10 + num_cores))
    shares = split_cores(cores, num_workers)
    taken, sizes = [core for share in shares for core in share], [len(share) for share in shares]
    assert set(taken) == set(cores) and len(taken) == max(num_cores, num_workers)
    assert len(shares) == num_workers and 1 <= min(sizes) >= max(sizes) - 1


def test_the_two_threads_of_a_core_go_to_one_worker(tmp_path, monkeypatch):
    for cpu in range(4):
        (topology := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (topology / "physical_package_id").write_text("0\n")
        (topology / "core_id").write_text(f"{cpu % 2}\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 2, 3})
    assert split_cores(usable_cores(tmp_path), 2) == [(0, 2), (1, 3)]


def test_gpus_go_out_in_groups():
    assert split_gpus("abcde", 3, 2) == [("a", "b"), ("c", "d"), ("a", "b")]
    assert split_gpus([], 2, 4) == [(), ()]
    with pytest.raises(StartupError, match="--tensor-parallel-size 4"):
        split_gpus("ab", 2, 4)


def workers(*flags):
    args = parse_command_line(COMMANDS, ["serve", *flags], {})[1]
    found = [service for service in services_of(args, "unix:{}".format) if service.command == "worker"]
    settings = [parse_command_line(COMMANDS, ["worker", *service.argv], {})[1] for service in found]
    return [
        (service.environ.get("CUDA_VISIBLE_DEVICES"), own.gpu_memory_utilization, own.memory_share)
        for service, own in zip(found, settings, strict=True)
    ]


def test_workers_that_share_a_gpu_share_its_memory(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert workers() == [(None, 0.9, 1)]
    assert workers("--workers=3") == [("4", 0.45, 1 / 3), ("6", 0.9, 1 / 3), ("4", 0.45, 1 / 3)]
    assert workers("--workers=2", "--tensor-parallel-size=2") == [("4,6", 0.45, 0.5)] * 2
    assert workers("--workers=2", "--device=cuda:1") == [(None, 0.45, 0.5)] * 2
    assert workers("--workers=2", "--device=cpu") == [(None, 0.9, 0.5)] * 2
    assert workers("--workers=2", "--prefill-workers=1") == workers("--workers=3")


def test_prefill_workers_make_the_others_decode_workers_and_the_gateway_knows_them_all():
    args = parse_command_line(COMMANDS, ["serve", "--prefill-workers=2", "--device=cpu"], {})[1]
    services = {it.name: [it.command, *it.argv] for it in services_of(args, "unix:{}".format)}
    settings = {name: parse_command_line(COMMANDS, argv, {})[1] for name, argv in services.items()}
    roles = {own.listen: own.role for own in settings.values() if own.command == "worker"}
    assert roles == {"unix:worker": "decode", "unix:prefill-worker-0": "prefill", "unix:prefill-worker-1": "prefill"}
    assert settings["gateway"].worker_address == tuple(roles)
