import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.backends.test_torch_xla import check_world
from tests.conftest import require, require_virtual_tpu
from tests.controller.hosts import pod
from tests.kernel import on_virtual_tpu
from xla_magic.client.environment import capture
from xla_magic.controller.hosts import transports

pytestmark = pytest.mark.slow

ASK_METADATA = """
import http.server, json, socket, sys, threading
from xla_magic.client.environment import capture
from xla_magic.machine import tpu
from xla_magic.controller.hosts import transports

class Metadata(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        text = json.loads(sys.argv[1]).get(self.path.rpartition('/attributes/')[2])
        self.send_response(200 if text and self.headers['Metadata-Flavor'] == 'Google' else 404)
        self.end_headers()
        self.wfile.write((text or '').encode())

server = http.server.HTTPServer(('127.0.0.1', 0), Metadata)
if json.loads(sys.argv[1]):  # Else it accepts, and never answers.
    threading.Thread(target=server.serve_forever, daemon=True).start()
found = tpu.find({'GCE_METADATA_HOST': f'127.0.0.1:{server.server_port}'})
hosts = [[item.name, item.fallback and item.fallback.by_hand] for item in transports.find('auto', found, capture())]
print(json.dumps([found.host_bounds, hosts]))
"""
TPU_ENV = (
    "ACCELERATOR_TYPE: 'v4-16'\nHOST_BOUNDS: '1,1,2'\nCHIPS_PER_HOST_BOUNDS: '2,2,1'\n"
    "WORKER_ID: '1'\nNODE_ID: 'my-pod'\nZONE: 'z'\nCONSUMER_PROJECT_ID: 'p'\n"
)


def ask_metadata(attributes, keys):
    require_virtual_tpu()
    require(shutil.which("ssh"), "needs ssh")
    pod.make_keys(keys)
    command = [*on_virtual_tpu("v4-8"), sys.executable, "-c", ASK_METADATA, json.dumps(attributes)]
    env = os.environ | {"PATH": f"{keys}/bin:{os.environ['PATH']}", "KUBERNETES_SERVICE_HOST": ""}
    return json.loads(subprocess.check_output(command, env=env))


@pytest.mark.parametrize("endpoints", ["w0,w1", "my-pod-w-0:1:w0,my-pod-w-1:2:w1"])
def test_auto_finds_the_workers_in_the_metadata(endpoints, tmp_path):
    bounds, hosts = ask_metadata(
        {"tpu-env": TPU_ENV, "worker-network-endpoints": endpoints}, tmp_path
    )
    gcloud = "gcloud compute tpus tpu-vm ssh my-pod --worker=0 --zone=z --project=p --internal-ip --command"
    assert (bounds, hosts) == ("1,1,2", [["w0", gcloud], ["local", None]])


def test_a_silent_metadata_server_is_given_up_on(tmp_path):
    assert ask_metadata({}, tmp_path) == ["", [["local", None]]]


ONE_GPU_SETUP = """import torch
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
loader = torch.utils.data.DataLoader(torch.randn(26, 3), 16, shuffle=True)
net = torch.nn.Linear(3, 1).to(device)"""
ONE_GPU_LOOP = """losses = []
for x in loader:
    errors = (net(x.to(device)) - 1).square()
    errors.mean().backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    losses += errors.tolist()"""


def test_auto_runs_on_both_workers_of_the_virtual_pod(new_kernel, tmp_path):
    require(os.geteuid() == 0 and pod.SSHD, "needs root and sshd")
    pod.make_keys(keys := tmp_path / "keys")
    env = {"PATH": f"{keys}/bin:{os.environ['PATH']}", "XLA_MAGIC_REACH_SECONDS": "120"}
    kernel = new_kernel("v4-16", env=env)
    sshd = [*on_virtual_tpu("v4-16:1"), sys.executable, pod.__file__, str(keys), "127.0.0.3"]
    kernel.run(
        f"import subprocess\nsshd = subprocess.Popen({sshd}, stderr=-1)\nsshd.stderr.readline()"
    )
    try:
        imports = "\nimport os, torch, torch_xla.runtime as xr"
        check_world(kernel, imports, 8, 8, hosts=2)
        assert kernel.value("xla_magic.last_run().ranks[0].host") == "127.0.0.3"
        kernel.run(
            f"%%xla_spawn --spmd --gather seen{imports}\nseen = rank, xr.global_runtime_device_count()"
        )
        assert kernel.value("seen") == [(0, 8), (1, 8)]
        kernel.run(f"{ONE_GPU_SETUP}\n{ONE_GPU_LOOP}\nexpected = net.weight\n{ONE_GPU_SETUP}")
        cell = kernel.run(f"%%xla_spawn --data-parallel --out net --gather losses\n{ONE_GPU_LOOP}")
        assert "Each of 8 devices gets 2" in cell.text
        assert kernel.value("net.weight.allclose(expected, atol=1e-5), losses[0] == losses[1]") == (
            True,
            True,
        )
        kernel.run("%xla_sh flock -F /dev/accel2 sleep 600 > /dev/null 2>&1 & sleep 0.5")
        error = kernel.fail("%%xla_spawn\n1", "UsageError").error
        assert error.count("sleep 600") == 2
        assert "ssh 127.0.0.3 'kill " in error
    finally:
        kernel.run("sshd.kill()")


def test_our_flags_are_in_the_help_of_the_real_gcloud(tmp_path):
    gcloud = shutil.which("gcloud")
    require(gcloud and os.geteuid() == 0, "needs gcloud, and root for a network namespace")
    route = transports.gcloud("name", 0, ["--zone=z", "--project=p", "--internal-ip"], capture())
    used = {"ssh": [word.partition("=")[0] for word in route.command if word.startswith("--")]}
    used["describe"] = ["--zone", "--project", "--quiet", "--format"]
    for verb, flags in used.items():
        command = ["unshare", "--net", gcloud, "compute", "tpus", "tpu-vm", verb, "--help"]
        page = subprocess.check_output(
            command, env=os.environ | {"CLOUDSDK_CONFIG": str(tmp_path)}, text=True
        )
        assert [flag for flag in flags if flag not in page] == []
