"""Two hosts in network namespaces, with real sshd servers and Ray nodes, and no route out.

Each sees its own files at the notebook's path, and no xla_magic.
Run as a script, this is the sshd of one host: python pod.py KEYS ADDRESS
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
ADDRESSES = {"a": "10.77.0.2", "b": "10.77.0.3"}
HEAD = "10.77.0.1"
ROOT = Path(__file__).resolve().parents[3]
RAY = str(Path(sys.executable).with_name("ray"))
RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": os.urandom(16).hex(),
}


def make_keys(folder):
    """Keys, and a `bin` folder whose ssh reads our config and whose gcloud hands over to it."""
    (folder / "bin").mkdir(parents=True)
    for name in ("host", "user", "stranger"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True)
    known = ",".join([*ADDRESSES.values(), "127.0.0.3"])
    (folder / "known").write_text(f"{known} {(folder / 'host.pub').read_text()}")
    aliases = "".join(f"Host {name}\n HostName {address}\n" for name, address in ADDRESSES.items())
    (folder / "config").write_text(
        f"{aliases}Host wrong-key\n HostName {ADDRESSES['a']}\n IdentityFile {folder}/stranger\n"
        f"Host unknown\n HostName {ADDRESSES['a']}\n HostKeyAlias unknown\n"
        "Host dark\n HostName 10.77.0.99\n"
        "Host mute\n ProxyCommand sleep 20\n"
        f"Host * !wrong-key\n IdentityFile {folder}/user\n"
        f"Host *\n UserKnownHostsFile {folder}/known\n IdentitiesOnly yes\n"
    )
    gcloud = shlex.join([sys.executable, str(Path(__file__).with_name("gcloud_standin.py"))])
    for name, command in (("ssh", f"{shutil.which('ssh')} -F {folder}/config"), ("gcloud", gcloud)):
        record = f'printf "%s\\n" "$*" >> {folder}/{name}.calls'
        (folder / "bin" / name).write_text(f'#!/bin/sh\n{record}\nexec {command} "$@"\n')
        (folder / "bin" / name).chmod(0o755)


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Pod:
    def __init__(self, folder):
        self.keys = folder / "keys"
        self.notebook = folder / "notebook"
        self.homes = {name: folder / name for name in ADDRESSES}
        self._spaces = {name: f"xm{os.getpid()}{name}" for name in ("n", *ADDRESSES)}
        self._processes = []
        self._ray_folder = f"/tmp/xm-ray-{os.getpid()}"  # Socket paths must be short.
        self.has_ray = False
        make_keys(self.keys)
        for path in (self.notebook, *self.homes.values()):
            path.mkdir()
        self.prefix = ["ip", "netns", "exec", self._spaces["n"]]
        self.env = {
            "PATH": f"{self.keys}/bin:{os.environ['PATH']}",
            "RAY_ADDRESS": f"{HEAD}:6379",
            "XLA_MAGIC_REACH_SECONDS": "120",  # All hosts share this machine's cores.
            **RAY_ENV,
        }

    def __enter__(self):
        for space in self._spaces.values():
            ip("netns", "add", space)
            ip("-n", space, "link", "set", "lo", "up")
        hub = ("-n", self._spaces["n"])
        ip(*hub, "link", "add", "hub", "up", "type", "bridge")
        ip(*hub, "address", "add", f"{HEAD}/24", "dev", "hub")
        for name, address in ADDRESSES.items():
            space = self._spaces[name]
            ip(*hub, "link", "add", f"to-{name}", "type", "veth", "peer", "eth0", "netns", space)
            ip(*hub, "link", "set", f"to-{name}", "master", "hub", "up")
            ip("-n", space, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", space, "link", "set", "eth0", "up")
            self.boot(name)
        return self

    def __exit__(self, *_):
        for name, space in self._spaces.items():
            self.kill(name)
            ip("netns", "delete", space)
        for process in self._processes:
            process.wait()
        shutil.rmtree(self._ray_folder, ignore_errors=True)

    def boot(self, name):
        sshd = self._on(name, sys.executable, __file__, self.keys, ADDRESSES[name])
        self._processes.append(subprocess.Popen(sshd, stderr=subprocess.PIPE))
        assert b"listening" in self._processes[-1].stderr.readline()
        if self.has_ray:
            self._join_ray(name)

    def start_ray(self):
        head = [
            "--head",
            "--num-cpus=0",
            "--include-dashboard=false",
            "--no-monitor",
            f"--temp-dir={self._ray_folder}",
        ]
        self._ray([*self.prefix, RAY], HEAD, *head)
        self.has_ray = True
        for name in ADDRESSES:
            self._join_ray(name)

    def pids(self, name):
        return [int(pid) for pid in ip("netns", "pids", self._spaces[name]).split()]

    def kill(self, name):
        while pids := self.pids(name):
            subprocess.run(
                ["kill", f"-{signal.SIGKILL.value}", *map(str, pids)], capture_output=True
            )

    def set_link(self, name, state):
        ip("-n", self._spaces["n"], "link", "set", f"to-{name}", state)

    def _join_ray(self, name):
        self._ray(self._on(name, RAY), ADDRESSES[name], f"--address={HEAD}:6379", "--num-cpus=1")

    def _ray(self, ray, address, *flags):
        command = [
            *ray,
            "start",
            f"--node-ip-address={address}",
            "--object-store-memory=80000000",
            "--include-log-monitor=false",
            *flags,
        ]
        subprocess.run(command, env=os.environ | RAY_ENV, check=True, stdout=subprocess.DEVNULL)

    def _on(self, name, *command):
        bind = shlex.join(["mount", "--bind", str(self.homes[name]), str(self.notebook)])
        hide = shlex.join(["mount", "-t", "tmpfs", "none", str(ROOT / "xla_magic")])
        script = f'{bind} && {hide} && exec "$@"'
        return [
            "ip",
            "netns",
            "exec",
            self._spaces[name],
            "sh",
            "-c",
            script,
            "sh",
            *map(str, command),
        ]


def serve(keys, address):
    """A login gets no variables from sshd, so hand on those of the host and of its compiler."""
    names = [name for name in os.environ if re.search("TPU_|^XLA_FLAGS|^TENSORFLOW_|^OMP_", name)]
    variables = [f'{name}="{os.environ[name]}"' for name in names]
    variables.append(f"PATH={keys}/bin:/usr/local/bin:/usr/bin:/bin")  # Hosts reach each other too.
    options = {
        "ListenAddress": address,
        "HostKey": f"{keys}/host",
        "AuthorizedKeysFile": f"{keys}/user.pub",
        "StrictModes": "no",
        "PidFile": "none",
        "LogLevel": "INFO",
        "SetEnv": " ".join([*variables, f"HOME={keys}"]),
    }
    os.makedirs("/run/sshd", exist_ok=True)
    os.execv(SSHD, [SSHD, "-De", "-f", os.devnull, *(f"-o{k}={v}" for k, v in options.items())])


if __name__ == "__main__":
    serve(*sys.argv[1:])
