"""Stands in for `gcloud compute tpus tpu-vm`, and hands over to real ssh as gcloud does."""

import argparse
import json
import subprocess
import sys
import time

from pod import ADDRESSES

if "--help" in sys.argv:
    print("gcloud compute tpus tpu-vm ssh [USER@]TPU [--internal-ip] [--worker=WORKER]")
    sys.exit()
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("words", nargs=5)
for flag in ("--zone", "--project", "--worker", "--command", "--format"):
    parser.add_argument(flag)
parser.add_argument("--ssh-flag", action="append", default=[])
parser.add_argument("--quiet", action="store_true")
parser.add_argument("--internal-ip", action="store_true")
given = parser.parse_args()
*group, verb, name = given.words
if group != ["compute", "tpus", "tpu-vm"] or (name, given.zone) != ("my-pod", "us-central2-b"):
    sys.exit(f"ERROR: (gcloud.compute.tpus.tpu-vm.{verb}) NOT_FOUND: {name} was not found")
addresses = list(ADDRESSES.values())
if verb == "describe":
    print(json.dumps({"state": "READY", "networkEndpoints": [{"ipAddress": a} for a in addresses]}))
    sys.exit()
for _ in range(10):
    print(f"SSH: Attempting to connect to worker {given.worker}...", file=sys.stderr)
    ssh = [
        "ssh",
        "-T",
        *given.ssh_flag,
        addresses[int(given.worker)],
        "--",
        *given.command.split(" "),
    ]
    if (status := subprocess.call(ssh)) != 255:
        break
    time.sleep(0.5)
sys.exit(status)
