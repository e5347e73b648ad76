"""%xla_doctor: what this set-up is, what is wrong with it, and a self-test."""

import platform
import re
import time
from collections.abc import Container, Iterator, Sequence

import xla_magic
from xla_magic import api, phrases
from xla_magic.backends import layout, registry
from xla_magic.backends.request import DeviceRequest
from xla_magic.backends.self_test import exercise
from xla_magic.client import session
from xla_magic.controller.hosts import preflight
from xla_magic.controller.hosts.connections import Host
from xla_magic.controller.hosts.preflight import Problem
from xla_magic.errors import SpawnError, UsageError
from xla_magic.integrations import registry as libraries
from xla_magic.machine.facts import WATCHED, installed
from xla_magic.protocol.hosts import HostFacts

_SHOWN = re.compile(
    r"TPU_(ACCELERATOR_TYPE|\w*BOUNDS|WORKER_\w+|PROCESS_\w+|VISIBLE_\w+|SKIP_MDS_QUERY|TOPOLOGY)"
    r"|CLOUD_TPU_TASK_ID|PJRT_DEVICE|CPU_NUM_DEVICES|LIBTPU_INIT_ARGS|ISTPUVM|COLAB_TPU_1VM"
    r"|XLA_(FLAGS|USE_\w+|DOWNCAST_BF16|\w+_DEBUG|MAGIC_(TAKEOVER|\w+_(GB|MB|SECONDS|RUNS|RANKS)))"
)
"""The variables that are known to be harmless. Any other may hold a secret."""
_REPLACED = re.compile(r"TPU_(PROCESS_ADDRESSES|PROCESS_BOUNDS|VISIBLE_CHIPS)|CLOUD_TPU_TASK_ID")
_SELF_TEST_SECONDS = 30


def examine(spec: str, *, with_self_test: bool) -> None:
    kernel = session.current()
    request = kernel.request(spec)
    hosts = kernel.loop.wait(kernel.resources.connections.survey(request))
    lines = [f"xla_magic {xla_magic.__version__} on {platform.system()} {platform.machine()}"]
    problems = preflight.unreachable(hosts) + preflight.uneven(hosts)
    if len(hosts) > 1 or not hosts[0].transport.is_local:
        problems += preflight.mismatched(hosts, installed(request.notebook.folders), spec)
    kept_pids = kernel.kept.pids if kernel.kept else set()
    by_description: dict[tuple[str, ...], list[str]] = {}
    for host in hosts:
        if host.facts:
            by_description.setdefault(tuple(_describe(host.facts)), []).append(host.transport.name)
            problems += _problems(host, host.facts, kept_pids)
    for description, names in by_description.items():
        lines += ["", f"Host {', '.join(names)}", *description]
    lines += ["", "Patches, by the versions that they are known to fit."]
    lines += ["* marks a required one, and - one that --no-monitor leaves out.", *_patches()]
    for failure in kernel.resources.failed_patches:
        lines.append(f"  {'Untested' if failure.is_untested else 'Failed'}: {failure.text}")
    if kernel.kept:
        lines += ["", f"{kernel.kept.describe()}. {kernel.kept.stop_command} frees them."]
    verdict = "No problems found."
    if problems:
        verdict = f"{phrases.count(len(problems), 'problem')}:\n{preflight.table(problems)}"
    print("\n".join([*lines, "", verdict]))
    if with_self_test:
        _self_test(spec)


def _self_test(spec: str) -> None:
    print("\nSelf-test")
    for name in ("launch", "launch again"):
        began = time.monotonic()
        try:
            results = api.spawn(exercise, hosts=spec, display="none", timeout=_SELF_TEST_SECONDS)
            _check_results(results)
        except (SpawnError, UsageError):
            print(f"  {name}: FAILED")
            raise
        run = api.last_run()
        took = phrases.duration(time.monotonic() - began)
        ranks = f"{phrases.count(len(results), 'rank')} on {run.hardware if run else ''}"
        print(f"  {name}: passed in {took}. An all-reduce is right with {ranks}.")


def _check_results(results: Sequence[object]) -> None:
    size = len(results)
    total = size * (size + 1) / 2
    wrong = [rank for rank, values in enumerate(results) if values != (rank, size, total, 8)]
    if wrong:
        raise SpawnError(
            f"{phrases.ranks(wrong)} computed wrong values. As (rank, world size, all-reduce, "
            f"matmul), the first has {results[wrong[0]]}.",
            wrong[0],
        )


def _describe(facts: HostFacts) -> Iterator[str]:
    hardware = f"{phrases.count(facts.gpus, 'GPU')}, no TPU" if facts.gpus else "CPU only, no TPU"
    if tpu := facts.tpu:
        backend, _ = registry.choose(DeviceRequest(), facts)
        fits = phrases.listed(layout.rank_counts(backend, tpu) or ["none"], "or")
        pod = f", one of {len(tpu.workers)} hosts" if len(tpu.workers) > 1 else ""
        kind = f" ({tpu.accelerator_type})" if tpu.accelerator_type else ""
        chips = phrases.count(len(tpu.nodes), "core" if tpu.generation == "7x" else "chip")
        hardware = f"TPU {tpu.generation}{kind}, {chips}{pod}. It takes --nprocs {fits}"
    yield f"  hardware   {hardware}"
    if facts.tpu:
        pids = sorted({holder.pid for holder in facts.holders})
        yield f"  chips      {f'held by pid {phrases.listed(pids)}' if pids else 'free'}"
    shared = f", /dev/shm {phrases.size(facts.shared_memory)}" if facts.shared_memory else ""
    yield f"  memory     {facts.memory / 2**30:.0f} GiB free{shared}"
    versions = [f"{name} {facts.versions[name]}" for name in WATCHED if name in facts.versions]
    yield f"  versions   {', '.join([f'Python {facts.python}', *versions])}"
    shown = sorted(filter(_SHOWN.fullmatch, facts.environment.env))
    for number, name in enumerate(shown):
        note = "  (replaced in the ranks)" if _REPLACED.fullmatch(name) else ""
        value = phrases.shortened(facts.environment.env[name], 160)
        yield f"  {'' if number else 'variables':9}  {name}={value}{note}"


def _patches() -> Iterator[str]:
    for library in dict.fromkeys(patch.library for patch in libraries.PATCHES):
        yield f"  {library.name} {library.versions()}"
        for patch in libraries.PATCHES:
            if patch.library == library:
                optional = "-" if patch.is_monitors else " "
                mark = "*" if patch.is_required else optional
                yield f"   {mark} {patch.describe()}: to {patch.purpose}"


def _problems(host: Host, facts: HostFacts, kept_pids: Container[object] = ()) -> Iterator[Problem]:
    name = host.transport.name
    backend, device = registry.choose(DeviceRequest(), facts)
    for obstacle in filter(None, [backend.obstacle(facts.versions, device), *backend.risks(facts)]):
        yield Problem(name, obstacle.why, obstacle.fix)
    if facts.memory < 1 << 30:
        yield Problem(name, "under 1 GiB of memory is free", "delete large variables, or restart")
    if not facts.tpu:
        return
    others = [holder.node for holder in facts.holders if holder.pid not in kept_pids]
    yield from preflight.held(host.transport, facts, others)
    if facts.shared_memory and facts.shared_memory <= 64 << 20:
        why = "/dev/shm is too small for DataLoader workers with large batches"
        yield Problem(name, why, "use num_workers=0, or start the container with --shm-size=8g")
