"""Takes out of the doctor's report what does not belong in a public bug report."""

import contextlib
import getpass
import os
import re
from collections.abc import Sequence

from xla_magic.controller.hosts.connections import Host
from xla_magic.export.secrets import Secrets

_ASSIGNED = re.compile(r"(?i)((?:token|secret|passw|api.?key|credential)\w*\W?[=:] *|Bearer )\S+")
_PERSONAL = re.compile(
    r"[\w.+-]+@[\w.-]+"  # A mail address, or a login.
    r"|(?<=/home/)[^/\s]+|(?<=/Users/)[^/\s]+|(?<=--project=)\S+|(?<=projects/)[^/\s]+"
    r"|(?<![\w.])(?!127\.|0\.)(?:\d{1,3}\.){3}\d{1,3}(?!\.?\w)"  # libtpu has a version 0.0.21.1.
    r"|(?<![\w:])(?=[\w:]*\d)(?:[0-9a-f]{1,4}::?){3,7}[0-9a-f]{1,4}\b"
)
_COMMON_NAMES = {"local", "localhost", "127.0.0.1", "root", "auto", "ray", "gcloud", "tpu", ""}


def without_secrets(text: str) -> str:
    secrets = Secrets()
    secrets.learn_environment([])
    pieces = secrets.split(text, is_code=True) or [text]
    text = "".join(piece if isinstance(piece, str) else "***" for piece in pieces)
    return _ASSIGNED.sub(r"\1***", text)


def aliases(spec: str, hosts: Sequence[Host]) -> dict[str, str]:
    """Give a stand-in for each name of a host, a project or the user."""
    names = dict.fromkeys(re.split(r"[,:/@]", spec), "NAME")
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "USER"
    for number, host in enumerate(hosts):
        host_names = [host.transport.name, host.transport.peer]
        if host.facts:
            host_names += [host.facts.name, host.facts.address]
        if tpu := host.facts and host.facts.tpu:
            names |= dict.fromkeys(tpu.gcloud_name.split("/"), "NAME")
            names |= {name: f"host-{worker}" for worker, name in enumerate(tpu.workers)}
        names |= dict.fromkeys(host_names, f"host-{number}")
    if len(home := os.path.expanduser("~")) > 1:
        names[home] = "~"
    # A host that is called `a` gives nothing away, and replacing that word would garble the text.
    private = [name for name in names if len(name) > 2 and name not in _COMMON_NAMES]
    return {name: names[name] for name in private}


def anonymous(text: str, names: dict[str, str]) -> str:
    """`names` are the `aliases`."""
    text = without_secrets(text)
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", names[name], text)
    return _PERSONAL.sub("***", text)
