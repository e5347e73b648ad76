import dataclasses
import platform

import pytest

from xla_magic import UsageError
from xla_magic.backends import layout, registry
from xla_magic.machine import facts, tpu
from xla_magic.protocol.hosts import DeviceRequest, Environment, HostFacts, Tpu

PAIR = {"torch": "2.9.0+cpu", "torch_xla": "2.9.0"}
TORCH_TPU = {"torch": "2.13.0", "torch_tpu": "0.2.0"}


def host(chips=None, versions=PAIR, gpus=0, **env):
    environment = Environment(env, "/", [])
    ports = list(range(9000, 9009))
    return HostFacts(
        "h",
        "10.0.0.1",
        "3.12",
        "python",
        versions,
        chips,
        gpus,
        [],
        ports,
        1 << 34,
        None,
        environment,
    )


def chips(generation, count, bounds="", **more):
    return Tpu(generation, [f"/dev/vfio/{n}" for n in range(count)], chip_bounds=bounds, **more)


@pytest.mark.parametrize(
    ("found", "nprocs", "processes", "threads", "bounds"),
    [
        (chips("v5e", 8, "2,4,1"), None, 8, 1, "2,4,1"),
        (chips("v5e", 8, "4,2,1"), None, 8, 1, "4,2,1"),
        (chips("v5e", 8, "2,4,1"), 4, 4, 1, "2,2,1"),
        (chips("v5e", 8, "2,4,1"), 2, 2, 1, "1,2,1"),
        (chips("v5e", 1, "2,2,1"), None, 1, 1, "1,1,1"),
        (chips("v3", 4), None, 4, 2, "2,2,1"),
        (chips("v2", 4), 2, 1, 2, "1,1,1"),
        (chips("v3", 4), 1, 1, 1, "1,1,1"),
        (chips("v5p", 4, "2,2,1"), None, 4, 1, "2,2,1"),
        (chips("7x", 8, "2,2,1"), None, 8, 1, "2,2,1,2"),
        (chips("7x", 8, "2,2,1"), 2, 2, 1, "1,1,1,2"),
    ],
)
def test_each_generation_gets_its_processes_and_bounds(found, nprocs, processes, threads, bounds):
    (plans,) = layout.plan(DeviceRequest(nprocs=nprocs), [host(found)]).processes
    assert [(plan.threads, plan.world_size) for plan in plans] == [
        (threads, processes * threads)
    ] * processes
    for index, plan in enumerate(plans):
        assert plan.env["TPU_PROCESS_BOUNDS"] == bounds
        assert plan.env["TPU_VISIBLE_CHIPS"] == plan.env["CLOUD_TPU_TASK_ID"] == str(index)
        addresses = plan.env["TPU_PROCESS_ADDRESSES"].split(",")
        assert len(addresses) == processes
        assert addresses[index] == f"localhost:{plan.env['TPU_PROCESS_PORT']}"


def test_a_pods_task_ids_follow_its_workers_in_whatever_order_they_are_named():
    worker = chips("v4", 4, "2,2,1", host_bounds="1,1,2", workers=["a", "b"])
    hosts = [host(dataclasses.replace(worker, worker=1)), host(worker)]
    second, first = layout.plan(DeviceRequest(), hosts).processes
    assert [plan.env["CLOUD_TPU_TASK_ID"] for plan in first + second] == list("01234567")
    assert first[0].env["TPU_PROCESS_BOUNDS"] == "2,2,2"
    assert first[0].env["TPU_PROCESS_ADDRESSES"].split(",")[3:5] == ["a:9003", "b:9000"]
    with pytest.raises(UsageError, match="Use --nprocs 8, or --hosts local"):
        layout.plan(DeviceRequest(nprocs=4), hosts)
    with pytest.raises(UsageError, match="these show 4 and 3 chips"):
        layout.plan(DeviceRequest(), [hosts[0], host(chips("v4", 3))])
    with pytest.raises(UsageError, match="every host of one slice exactly once"):
        layout.plan(DeviceRequest(), [hosts[0], hosts[0]])


@pytest.mark.parametrize(
    ("facts", "options", "message"),
    [
        (
            host(chips("v5e", 1)),
            DeviceRequest(nprocs=8),
            "has 1 device. Use --nprocs 1, or --device cpu",
        ),
        (host(chips("v5e", 8)), DeviceRequest(nprocs=3), "Use --nprocs 1, 2, 4 or 8"),
        (host(chips("v4", 4)), DeviceRequest(nprocs=8), "has 4 devices"),
        (
            host(versions={"torch": "2.9.0"}),
            DeviceRequest(backend="xla"),
            "torch_xla is not installed",
        ),
        (host(chips("v5e", 8), {"torch": "2.9.0"}), DeviceRequest(), "torch_xla is not installed"),
        (host(versions={**PAIR, "torch": "2.10.0"}), DeviceRequest(), 'pip install "torch==2.9.*"'),
        (host(versions={}), DeviceRequest(), "pip install torch"),
        (host(gpus=2), DeviceRequest(nprocs=4, device="cuda"), "Use --nprocs 2"),
        (host(XLA_USE_SPMD="1"), DeviceRequest(), "Add --spmd"),
        (host(CPU_NUM_DEVICES="many"), DeviceRequest(), "CPU_NUM_DEVICES"),
        (host(), DeviceRequest(nprocs=65), "at most 64 ranks"),
        (host(), DeviceRequest(backend="torch", spmd=True), "needs --backend xla"),
        (host(), DeviceRequest(backend="xla", device="cuda"), "Use --backend torch"),
        (host(chips("v4", 4), TORCH_TPU), DeviceRequest(), "does not support TPU v4"),
        (host(chips("v5e", 6)), DeviceRequest(), "Set TPU_HOST_BOUNDS"),
    ],
)
def test_what_cannot_run_is_refused_with_what_would(facts, options, message):
    with pytest.raises(UsageError) as refusal:
        layout.plan(options, [facts])
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("facts", "backend", "device", "ranks", "warning"),
    [
        (host(), "xla", "cpu", 2, ""),
        (host(CPU_NUM_DEVICES="5"), "xla", "cpu", 5, ""),
        (host(PJRT_DEVICE="TPU"), "xla", "cpu", 2, "no TPU chips were found"),
        (host(versions={"torch": "2.9.0"}), "torch", "cpu", 2, "runs on plain PyTorch"),
        (host(versions={"torch": "2.9.0"}, gpus=2), "torch", "cuda", 2, "runs on plain PyTorch"),
        (host(gpus=2), "xla", "cpu", 2, "--backend torch"),
        (
            host(chips("v6e", 4), {"torch": "2.13.0", "torch_tpu": "0.2.0"}),
            "torch",
            "tpu",
            4,
            "",
        ),
    ],
)
def test_the_default_is_what_the_machine_has_and_says_so(facts, backend, device, ranks, warning):
    plan = layout.plan(DeviceRequest(), [facts])
    assert (plan.backend.flag_value, plan.first.device, plan.first.world_size) == (
        backend,
        device,
        ranks,
    )
    assert warning in "".join(plan.warnings)
    assert bool(warning) == bool(plan.warnings)


def test_hosts_share_the_cpu_devices_evenly_but_no_mesh():
    with pytest.raises(UsageError, match="Try --nprocs 4"):
        layout.plan(DeviceRequest(nprocs=3), [host(), host()])
    (warning,) = layout.plan(DeviceRequest(nprocs=4, spmd=True), [host(), host()]).warnings
    assert "each host's SPMD mesh is its own" in warning


def test_a_layout_that_cannot_be_turned_stays_as_it_is():
    planned = layout.plan(DeviceRequest(), [host(chips("v5e", 8))])
    assert planned.turned() == planned


def test_torch_xla_is_not_advised_where_it_has_no_wheel(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(UsageError, match=r"x86-64 Linux only[\s\S]*--backend torch"):
        layout.plan(DeviceRequest(backend="xla"), [host(versions={"torch": "2.9.0"})])


def test_a_torch_xla_that_is_not_known_chooses_its_own_libtpu():
    requirements = registry.named("torch_xla").requirements("3.0.0", has_tpu=True)
    assert requirements == ["torch_xla[tpu]==3.0.0"]


def test_torch_tpu_gets_its_own_topology_variables():
    facts = host(chips("v5e", 4, "2,2,1"), {"torch": "2.13.0", "torch_tpu": "0.2.0"})
    env = layout.plan(DeviceRequest(), [facts]).first.env
    assert (env["TORCH_TPU_TOPOLOGY"], env["TORCH_TPU_DEVICES_PER_HOST"]) == ("2,2,1", "4")
    assert env["TORCH_TPU_SLICEBUILDER_ADDRESSES"].count("localhost:") == 4


@pytest.mark.parametrize(("cores", "visible"), [(2, "0"), (4, "0,1"), (8, None)])
def test_spmd_on_7x_lists_chips_and_not_cores(cores, visible):
    facts = host(chips("7x", 8, "2,2,1"))
    plan = layout.plan(DeviceRequest(cores, spmd=True), [facts]).first
    assert (plan.env["TPU_VISIBLE_CHIPS"], len(plan.chips)) == (visible, cores)
    with pytest.raises(UsageError, match="Use --nprocs 2, 4 or 8"):
        layout.plan(DeviceRequest(1, spmd=True), [facts])


def test_versions_come_from_the_first_folder_that_has_the_package(tmp_path):
    for name in (
        "a/torch-2.8.0+cpu.dist-info",
        "b/torch-2.9.0.dist-info",
        "b/torch_xla-2.9.0.dist-info",
    ):
        (tmp_path / name).mkdir(parents=True)
    found = facts.installed([str(tmp_path / "a"), "/missing", str(tmp_path / "b")])
    assert found == {"torch": "2.8.0+cpu", "torch_xla": "2.9.0"}


@pytest.mark.parametrize("text", ["w-0:7:a,w-1:8:b", "a,b", " a, b\n"])
def test_both_endpoint_formats_give_the_workers(text):
    assert tpu.parse_workers(text) == ["a", "b"]


@pytest.mark.parametrize(
    ("machine", "device", "devices"),
    [
        (host(chips("v5e", 8, "2,4,1")), "tpu", 8),
        (host(chips("v5e", 1, "2,2,1")), "tpu", 1),
        (host(chips("v5e", 1), versions=TORCH_TPU), "tpu", 1),
        (host(gpus=1), "cuda", 1),
        (host(versions={"torch": "2.9.0"}), "cpu", 1),
    ],
)
def test_data_parallel_has_one_process_with_all_devices(machine, device, devices):
    planned = layout.plan(DeviceRequest(data_parallel=True), [machine])
    assert (planned.first.device, planned.first.world_size, planned.devices) == (device, 1, devices)


@pytest.mark.parametrize(
    "machine",
    [host(gpus=2, versions={"torch": "2.9.0"}), host(chips("v5p", 4), versions=TORCH_TPU)],
)
def test_data_parallel_on_several_devices_needs_torch_xla(machine):
    with pytest.raises(UsageError, match=r"--nprocs 1.*DDP.*Accelerate"):
        layout.plan(DeviceRequest(data_parallel=True), [machine])
    assert layout.plan(DeviceRequest(nprocs=1, data_parallel=True), [machine]).devices == 1


def test_data_parallel_items_get_several_chips_each():
    request = DeviceRequest(nprocs=4, data_parallel=True, parallel=True)
    slots = layout.plan_slots(request, [host(chips("v5e", 8, "2,4,1"))])
    assert [(len(slot.devices), slot.layout.first.spmd) for slot in slots] == [(4, True)] * 2
