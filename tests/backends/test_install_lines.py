"""What we tell users to install must be installable, and must not break what they have."""

import contextlib
import functools
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from tests.backends.test_layout import PAIR, TORCH_TPU, chips, host
from tests.conftest import require
from tests.kernel import ROOT
from xla_magic import UsageError
from xla_magic.backends import layout, registry
from xla_magic.controller.hosts import preflight, transports
from xla_magic.controller.hosts.connections import Host
from xla_magic.controller.reports import advice
from xla_magic.protocol.hosts import DeviceRequest

REQUESTS = [
    DeviceRequest(),
    DeviceRequest(device="cpu"),
    DeviceRequest(spmd=True),
    DeviceRequest(backend="xla"),
    DeviceRequest(backend="torch"),
    DeviceRequest(backend="torch", device="tpu"),
]


def said_on(versions):
    """Every warning, refusal and finding of the doctor, with and without a TPU."""
    for facts in (host(chips("v5e", 8), versions), host(None, versions)):
        for request in REQUESTS:
            try:
                yield from layout.plan(request, [facts]).warnings
            except UsageError as error:
                yield str(error)
        with contextlib.suppress(UsageError):
            yield from (
                risk.fix for risk in registry.choose(DeviceRequest(), facts)[0].risks(facts)
            )


@functools.cache
def suggested_lines():
    stacks = [
        {},
        {"torch": "2.9.0"},
        {**PAIR, "tensorflow": "2"},
        {"torch": "2.9.0", "torch_xla": "2.8.0"},
    ]
    texts = [
        text
        for versions in (*stacks, {**TORCH_TPU, "torch": "2.9.0"})
        for text in said_on(versions)
    ]
    texts += [line for _, line in advice.TABLE]
    for installed in (PAIR, {"torch": "2.8.0", "torch_xla": "2.8.0"}, TORCH_TPU):
        rows = [host(chips("v5e", 8), versions) for versions in (installed, {})]
        pod = [Host(transports.ssh("a", facts.environment), None, facts) for facts in rows]
        texts += [problem.fix for problem in preflight.mismatched(pod, installed, "a")]
    texts += [path.read_text() for path in (ROOT / "docs").rglob("*.md")]
    lines = {line for text in texts for line in re.findall(r"pip install ([^`\n|]+)", text)}
    words = (tuple(word.strip("'\"") for word in line.split()) for line in lines)
    return {
        line for line in words if not line[0].startswith((".", "$("))
    }  # Those install xla_magic.


@pytest.mark.parametrize("versions", [PAIR, TORCH_TPU, {**PAIR, **TORCH_TPU}])
def test_no_advice_would_break_a_working_install(versions):
    assert [text for text in said_on(versions) if re.search("pip install .*torch", text)] == []


def test_torch_tpu_is_the_default_beside_a_torch_xla_that_it_has_displaced():
    plan = layout.plan(DeviceRequest(), [host(chips("v5e", 8), {**PAIR, **TORCH_TPU})])
    assert (plan.backend.label, plan.warnings) == ("TorchTPU", [])


@functools.cache
def wheels(name):
    """None where a mirror's policy forbids the package. One that does not exist is an error."""
    try:
        with urllib.request.urlopen(f"https://pypi.org/simple/{name}/", timeout=120) as page:
            files = set(re.findall(r">([^<>]+\.whl)<", page.read().decode()))
    except urllib.error.HTTPError as error:
        if error.code == 403:
            return None
        raise
    return [parse_wheel_filename(file) for file in files]


def skip_if_forbidden(names):
    if forbidden := sorted({name for name in names if wheels(name) is None}):
        pytest.skip(f"the package index forbids {', '.join(forbidden)}, which stays unchecked")


@pytest.mark.slow
@pytest.mark.parametrize("minor", [10, 11, 12, 13])
def test_all_that_we_suggest_has_a_wheel_for_every_python(minor):
    suggested = {Requirement(word) for line in suggested_lines() for word in line}
    for needed in suggested:
        name = canonicalize_name(needed.name)
        assert not needed.extras, "an extra may pin what has no wheel"
        if wheels(name) is None:
            continue
        fitting = [
            tag
            for _, version, _, tags in wheels(name)
            for tag in tags
            if version in needed.specifier
            and tag.interpreter in ("py3", f"cp3{minor}")
            and re.fullmatch("any|manylinux.*x86_64", tag.platform)
        ]
        assert fitting or (name, minor) == ("torch-tpu", 10), needed  # It is not suggested there.
    skip_if_forbidden(canonicalize_name(needed.name) for needed in suggested)


@pytest.mark.slow
@pytest.mark.stacks
def test_the_line_for_a_tpu_resolves_on_this_python():
    """Only this one is resolved in full, since an index may serve metadata as whole wheels."""
    uv = shutil.which("uv") or shutil.which("uv", path=ROOT / ".venv-uv/bin")
    require(uv, "needs uv")
    line = ("torch==2.9.0", "torch_xla==2.9.0", "libtpu==0.0.21.*")
    assert line in suggested_lines()
    skip_if_forbidden(["libtpu"])
    command = [uv, "pip", "compile", "--quiet", "--no-config", "--only-binary=:all:", "-"]
    command += [f"--python={sys.executable}", "--python-platform=x86_64-manylinux_2_35"]
    assert "libtpu==0.0.21" in subprocess.check_output(command, input="\n".join(line), text=True)
