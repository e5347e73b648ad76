"""%xla_doctor: what this set-up is, what is wrong with it, and a self-test."""

import importlib.util
import os
import pickle
import platform
import re
import signal
import subprocess
import sys
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

import xla_magic
from xla_magic import phrases, system
from xla_magic.backends import registry
from xla_magic.client import session
from xla_magic.controller.hosts import preflight
from xla_magic.controller.hosts.connections import Host
from xla_magic.controller.hosts.preflight import Problem
from xla_magic.errors import SpawnError, UsageError
from xla_magic.ipython import hardware_checks, redaction
from xla_magic.machine import boot
from xla_magic.machine.facts import WATCHED, installed
from xla_magic.patches.patch import every_patch
from xla_magic.protocol.hosts import DeviceRequest, HostFacts
from xla_magic.views import rich

_SHOWN = re.compile(
    r"TPU_(ACCELERATOR_TYPE|\w*BOUNDS|WORKER_\w+|PROCESS_\w+|VISIBLE_\w+|SKIP_MDS_QUERY|TOPOLOGY)"
    r"|CLOUD_TPU_TASK_ID|PJRT_DEVICE|CPU_NUM_DEVICES|LIBTPU_INIT_ARGS|ISTPUVM|COLAB_TPU_1VM"
    r"|COLAB_RELEASE_TAG|KAGGLE_KERNEL_RUN_TYPE"
    r"|XLA_(FLAGS|USE_\w+|DOWNCAST_BF16|\w+_DEBUG|MAGIC_(TAKEOVER|\w+_(GB|MB|SECONDS|RUNS|RANKS)))"
)
"""The variables that are known to be harmless. Any other may hold a secret."""
_REPLACED = re.compile(r"TPU_(PROCESS_ADDRESSES|PROCESS_BOUNDS|VISIBLE_CHIPS)|CLOUD_TPU_TASK_ID")
_WIDGETS = "widgets"
CHECKS = (*hardware_checks.CHECKS, _WIDGETS)


def examine(hosts: str = "auto", check: str | None = None) -> None:
    """Report the hardware, the versions and who holds the chips, with a fix for each problem.

    Usage: %xla_doctor [--check [a,b]] [--hosts WHICH]. --check also tries the hardware, with
    all checks or those named, which takes a few minutes. Its report is meant for bug reports:
    it holds no secrets, and hides the names of hosts and users.
    """
    checks = check.split(",") if check else CHECKS
    if unknown := [name for name in checks if name not in CHECKS]:
        raise UsageError(f"There is no check {unknown[0]!r}. There are {phrases.listed(CHECKS)}.")
    kernel = session.current()
    request = kernel.request(hosts)
    surveyed = kernel.loop.wait(kernel.resources.connections.survey(request))
    lines = [f"xla_magic {xla_magic.__version__} on {platform.system()} {platform.machine()}"]
    problems = preflight.unreachable(surveyed) + preflight.uneven(surveyed)
    if len(surveyed) > 1 or not surveyed[0].transport.is_local:
        problems += preflight.mismatched(surveyed, installed(request.notebook.folders), hosts)
    kept_pids = kernel.kept.pids if kernel.kept else set()
    by_description: dict[tuple[str, ...], list[str]] = {}
    for host in surveyed:
        if host.facts:
            by_description.setdefault(tuple(_describe(host.facts)), []).append(host.transport.name)
            problems += _problems(host, host.facts, kept_pids)
    for description, alike in by_description.items():
        lines += ["", f"Host {', '.join(alike)}", *description]
    if check is None:
        lines += ["", "Patches, by the versions that they are known to fit."]
        lines += ["* marks a required one, and - one that --no-monitor leaves out.", *_patches()]
    for failure in kernel.resources.failed_patches:
        lines.append(f"  {'Untested' if failure.is_untested else 'Failed'}: {failure.text}")
    if kernel.kept:
        lines += ["", f"{kernel.kept.describe()}. {kernel.kept.stop_command} frees them."]
    names = {} if check is None else redaction.aliases(hosts, surveyed)
    verdict = "No problems found."
    if problems:
        problems = [replace(row, host=names.get(row.host, row.host)) for row in problems]
        verdict = f"{phrases.count(len(problems), 'problem')}:\n{preflight.table(problems)}"
    report = "\n".join([*lines, "", verdict])
    if check is None:
        print(redaction.without_secrets(report))
        return
    print(redaction.anonymous(report, names))
    if problems:
        print("Names and addresses are hidden here. %xla_doctor without --check shows them.")
    _self_test(_machine(hosts, surveyed), checks, names)


def _machine(spec: str, hosts: Sequence[Host]) -> hardware_checks.Machine:
    known = [host.facts for host in hosts if host.facts]
    backend = registry.choose(DeviceRequest(), known[0])[0] if known else registry.BACKENDS[0]
    tpu = known[0].tpu if known else None
    running = [handle for handle in session.current().runs.joinable() if handle.is_running]
    obstacle = ""
    if len(known) < len(hosts):
        obstacle = "not every host can be reached"
    elif any(facts.holders for facts in known) or any(run.uses_tpu for run in running):
        obstacle = "the TPU is in use. If that is by this notebook, %xla_stop frees it"
    programs = ["" if host.transport.is_local else host.transport.command[0] for host in hosts]
    return hardware_checks.Machine(spec, programs, backend, tpu, obstacle, dict(os.environ))


def _self_test(
    machine: hardware_checks.Machine, checks: Sequence[str], names: dict[str, str]
) -> None:
    print("\nChecks. They leave no file, and change nothing in the notebook.")
    chosen = [name for name in hardware_checks.CHECKS if name in checks]
    path = boot.without_folder(sys.path, os.getcwd())
    with subprocess.Popen(
        boot.command(hardware_checks.__name__, path, *chosen),
        env=system.environment_at_start(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        assert process.stdin and process.stdout
        with process.stdin:
            pickle.dump(machine, process.stdin)
        try:
            for line in process.stdout:
                print(redaction.anonymous(line.decode(errors="replace"), names), end="", flush=True)
        except BaseException:
            process.send_signal(signal.SIGINT)  # It ends its ranks, and removes its folder.
            raise
    if process.returncode < 0:
        cause = signal.strsignal(-process.returncode)
        print(hardware_checks.line("the rest", "FAILED", f"the checks' process died: {cause}"))
    if _WIDGETS in checks:
        print(hardware_checks.line(_WIDGETS, *_show_widget()))
    if process.returncode:
        raise SpawnError("A check has failed. Please paste the report above into a bug report.")
    if machine.obstacle:
        raise UsageError(f"No rank was started, since {machine.obstacle}.")


def _show_widget() -> tuple[str, str]:
    """Only the user can tell whether a front end draws widgets."""
    if not (hasattr(rich.shell(), "kernel") and importlib.util.find_spec("ipywidgets")):
        return "skipped", "it needs a notebook with ipywidgets"
    widget = importlib.import_module("ipywidgets").HTML("<b>Widgets work</b>")
    importlib.import_module("IPython.display").display(widget)
    return "look", "please say whether “Widgets work” is shown above, in bold"


def _describe(facts: HostFacts) -> Iterator[str]:
    hardware = f"{phrases.count(facts.gpus, 'GPU')}, no TPU" if facts.gpus else "CPU only, no TPU"
    if tpu := facts.tpu:
        backend, _ = registry.choose(DeviceRequest(), facts)
        fits = phrases.listed(backend.rank_counts(tpu) or ["none"], "or")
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
    for library in dict.fromkeys(patch.library for patch in every_patch()):
        yield f"  {library.name} {library.versions()}"
        for patch in every_patch():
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
