"""What is wrong with each host, and the command that fixes it. Pure functions of the facts."""

import os
import re
import shlex
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from xla_magic import phrases
from xla_magic.backends import registry
from xla_magic.controller.hosts.connections import Host, ReadyHost
from xla_magic.controller.hosts.transports import Transport
from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import HostFacts


@dataclass(frozen=True)
class Problem:
    host: str
    why: str
    fix: str
    is_passing: bool = False
    """Whether it is sure to go away by itself."""


def passed(hosts: Sequence[Host], problems: Sequence[Problem]) -> list[ReadyHost]:
    """Return the hosts as ready, or raise a UsageError that lists the problems."""
    if not problems:
        return [ReadyHost(host.link, host.facts) for host in hosts if host.link and host.facts]
    includes_this_host = any(host.transport.is_local for host in hosts)
    if includes_this_host and len(hosts) == 1:
        raise UsageError("\n".join(f"{problem.why}.\n{problem.fix}" for problem in problems))
    count = len({problem.host for problem in problems})
    way_out = "\nTo use this host alone: --hosts local" if includes_this_host else ""
    raise UsageError(f"Hosts not ready: {count} of {len(hosts)}.\n{table(problems)}{way_out}")


def table(problems: Sequence[Problem]) -> str:
    width = max(len(problem.host) for problem in [Problem("host", "", ""), *problems])
    rows = [f"  {'host':{width}}  problem"]
    for problem in problems:
        rows += [f"  {problem.host:{width}}  {problem.why}", f"  {'':{width}}  fix: {problem.fix}"]
    return "\n".join(rows)


def unreachable(hosts: Sequence[Host]) -> list[Problem]:
    return [_explain(host.transport, host.complaint) for host in hosts if host.facts is None]


def mismatched(hosts: Sequence[Host], local: Mapping[str, str], spec: str) -> list[Problem]:
    """Compare the hosts' packages with the notebook's, or with each other's if it lacks one."""
    problems = []
    known = [host.facts.versions for host in hosts if host.facts]
    for backend in reversed(registry.BACKENDS):  # The last one's package is torch itself.
        name = backend.package
        wanted = next((versions[name] for versions in (local, *known) if name in versions), "")
        wanted = wanted.partition("+")[0]
        if name != "torch" and not any(name in versions for versions in known):
            continue
        for host in hosts:
            has = host.facts.versions.get(name, "") if host.facts else wanted
            if has.partition("+")[0] != wanted:
                needed = backend.requirements(wanted, has_tpu=bool(host.facts and host.facts.tpu))
                why = f"{name} {has}, not {wanted}" if has else f"{name} is not installed"
                fix = f"%xla_sh --hosts {spec} pip install {shlex.join(needed)}"
                problems.append(Problem(host.transport.name, why, fix))
    return problems


def held(transport: Transport, facts: HostFacts, chips: Collection[str]) -> list[Problem]:
    owners = {holder.pid: holder for holder in facts.holders if holder.node in chips}
    problems = []
    for pid, owner in owners.items():
        if transport.is_local and pid == os.getpid():
            why = "This kernel holds the TPU, and cannot give it back while it runs"
            fix = "Restart the kernel, and run %load_ext xla_magic first, before any XLA code."
        elif owner.detached_run:
            why = f"The TPU is in use by the detached run {owner.detached_run}"
            fix = (
                f"In its notebook's directory, %xla_wait {owner.detached_run} joins it, and "
                f"%xla_stop {owner.detached_run} ends it."
            )
        else:
            why = f"The TPU ({owner.node}) is held by pid {pid}: {owner.command}"
            kill = f"!kill {pid}" if transport.is_local else f"{transport.by_hand} 'kill {pid}'"
            fix = f"Wait for it, or end it if it is yours: {kill}"
        problems.append(Problem(transport.name, why, fix, owner.is_leaving))
    return list(dict.fromkeys(problems))[:3]


def uneven(hosts: Sequence[Host]) -> list[Problem]:
    """Find the hosts that have no TPU although others do."""
    if not any(host.facts and host.facts.tpu for host in hosts):
        return []
    names = [host.transport.name for host in hosts if host.facts and not host.facts.tpu]
    fix = "leave it out of --hosts, or use --device cpu"
    return [Problem(name, "it has no TPU", fix) for name in names]


def _explain(transport: Transport, said: str) -> Problem:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    login = f"{transport.by_hand} true"
    install_python = f"install Python {version} there, or set XLA_MAGIC_PYTHON to its path"
    accept_key = f"check the key and accept it in a terminal: {login}"
    copy_key = f"run once in a terminal: {login}"
    if transport.command[0] == "ssh":
        copy_key = f"ssh-copy-id {shlex.quote(transport.name)}"
    for pattern, why, fix in (
        (r"wrong Python: (.*)", rf"Python \1, not {version}", install_python),
        (r"no Python found", "it has no Python", install_python),
        (r"Host key verification failed", "its host key is unknown, or has changed", accept_key),
        (r"Permission denied \(.*", "it does not accept your ssh key", copy_key),
        (r"^(ssh|gcloud): No such file", r"\1 is not installed here", "install it, on PATH"),
    ):
        if match := re.search(pattern, said, re.MULTILINE):
            return Problem(transport.name, match.expand(why), fix)
    lines = [line for line in said.splitlines() if line.strip() and not line.startswith("#####")]
    why = phrases.shortened("; ".join(lines[-2:]), 200)
    return Problem(transport.name, why, f"make this work: {login}")
