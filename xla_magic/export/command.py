"""Finds what a run was started with, and writes the script and its side file."""

import ast
import builtins
import hashlib
import os
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from xla_magic import phrases, system
from xla_magic.client import prepare
from xla_magic.client.launches import Inputs, Launch
from xla_magic.client.session import Session
from xla_magic.errors import UsageError
from xla_magic.export import side_file
from xla_magic.export.script import RESULTS, SIDE_FILE, Script
from xla_magic.options import parsing
from xla_magic.state.code.cell_module import CellModule
from xla_magic.state.code.program import Program
from xla_magic.store import folders
from xla_magic.store.run import Run

_MARK = "# Written by %xla_export. Checksum: "
_AGAIN = "Run it again, and export that."


def export(
    session: Session, run: Run, path: str, namespace: dict[str, Any], *, with_secrets: bool = False
) -> list[str]:
    """Write the two files, and give the lines to tell the user."""
    file = Path(path).expanduser()
    _check_paths(file)
    last = session.launches.get(run.id) or _stored(run)
    if last.inputs or last.flags.get("keep"):
        launches, warnings = _with_earlier_cells(session, run, last)
    else:
        launches, warnings = _with_present_values(session, run, last, namespace)
    script = Script(namespace, session.imports, file, launches, with_secrets=with_secrets)
    text = script.text(run.id)
    if file.stem in {name.partition(".")[0] for name in script.body.imports.modules}:
        raise UsageError(f"{path} would hide the module {file.stem}. Choose another name.")
    mode = 0o600 if with_secrets else 0o666
    pieces = script.body.side_file.pickler.buffers().pieces()
    try:
        _replace(file.with_suffix(SIDE_FILE), [side_file.HEADER, *pieces], mode)
        _replace(file, [_signed(text.encode())], mode)
    except OSError as error:
        raise UsageError(f"{path} could not be written: {error.strerror}.") from None
    what = f"run {run.id}"
    if last.earlier:
        what += f" and the {phrases.count(len(last.earlier), 'kept cell')} before it"
    lines = [f"Wrote {path} from {what}. Run it with: python {path}", *script.notes()]
    if script.body.redactor.lookups or script.unwritten():
        lines.append("No secret or value of the environment was written. --with-secrets does that.")
    return [*lines, *warnings, *script.warnings]


def _with_earlier_cells(session: Session, run: Run, last: Launch) -> tuple[list[Launch], list[str]]:
    """Give the run's launch, after those of the same kept ranks. Also give warnings."""
    launches = []
    warnings = []
    for name in (*last.earlier, run.id):
        launch = session.launches.get(name)
        if not (launch and launch.inputs):
            raise UsageError(
                f"Run {run.id} went on in kept ranks, and this kernel no longer has what each of "
                "their cells was started with. Run those cells again, and export the last."
            )
        earlier = name != run.id and session.runs.open(run.directory.with_name(name))
        if earlier and earlier.cause and launch.source:
            # The cells after it count on the variables that it took along.
            launch = Launch(
                "pass  # This cell did not succeed.\n", 0, {"keep": True}, launch.inputs
            )
            warnings.append(
                f"Warning: the kept cell of run {name} did not succeed, and is left out."
            )
        launches.append(launch)
    return launches, warnings


def _stored(run: Run) -> Launch:
    run.catch_up()
    flags = {name: ast.literal_eval(text) for name, text in run.flags.items()}
    flags = flags or {"nprocs": run.world_size, "out": run.outs, "gather": run.gathers}
    if run.items:
        flags.setdefault("each", {"": len(run.items)})
    if missing := [name for name in flags.get("env", ()) if name not in os.environ]:
        raise UsageError(
            f"Run {run.id} had --env {missing[0]}, whose value is not stored. {_AGAIN}"
        )
    flags["env"] = {name: os.environ[name] for name in flags.get("env", ())}
    source = system.read(run.directory / folders.MODULE)
    return Launch(source, 0, {name: value for name, value in flags.items() if value}, None)


def _with_present_values(
    session: Session, run: Run, launch: Launch, namespace: dict[str, Any]
) -> tuple[list[Launch], list[str]]:
    gone = f"This kernel no longer has what run {run.id} was started with"
    are_items_only_counted = int in map(type, launch.flags.get("each", {}).values())
    if not launch.source or are_items_only_counted:
        raise UsageError(f"{gone}. {_AGAIN}")
    cell = CellModule(launch.source, ast.parse(launch.source), launch.compiler_flags)
    program = Program(namespace, cell)
    options = parsing.from_arguments(launch.flags)
    known = {*namespace, *options.given_names, *vars(builtins), "get_ipython"}
    if not program.names.dynamic and (missing := sorted(program.names.certain - known)):
        names = phrases.listed(f"`{name}`" for name in missing)
        raise UsageError(f"{gone}. Run the cells that define {names}, and export again.")
    packed = prepare.pack(program, options, session.imports)
    warning = f"Warning: {gone}, so the script has the notebook's present values and random state."
    for name in sorted(packed.sizes.keys() & {*options.results}):
        warning += f" `{name}` may already be what the run returned."
    return [replace(launch, inputs=Inputs(packed.buffers.segments))], [warning]


def _check_paths(script: Path) -> None:
    """Refuse to replace anything but what an export wrote, and nobody has changed since."""
    if script.suffix != ".py":
        raise UsageError(f"A script's name ends in .py, as in %xla_export train.py: {script}")
    if not script.parent.is_dir():
        raise UsageError(f"There is no folder {script.parent}. Make it first.")
    why = "was not written by %xla_export"
    if os.path.lexists(script):
        text = _start_of(script, 1 << 26)
        if text != _signed(text.partition(b"\n")[2]):
            why = "has been edited since its export" if text.startswith(_MARK.encode()) else why
            raise UsageError(f"{script} {why}, so it stays. Choose another name, or move it.")
    elif os.path.lexists(results := script.with_suffix(RESULTS)):
        raise UsageError(f"The script would overwrite {results}. Choose another name.")
    inputs = script.with_suffix(SIDE_FILE)
    if os.path.lexists(inputs) and _start_of(inputs, len(side_file.MARK)) != side_file.MARK:
        raise UsageError(f"{inputs} {why}, so it stays. Choose another name, or move it.")


def _start_of(path: Path, size: int) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(size)


def _signed(text: bytes) -> bytes:
    return f"{_MARK}{hashlib.sha256(text).hexdigest()[:12]}\n".encode() + text


def _replace(path: Path, pieces: Iterable[bytes | memoryview], mode: int) -> None:
    """Write a new file and rename it, since a script that is running has mapped the old one."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".xla-export-") as folder:
        new = os.path.join(folder, path.name)
        with open(os.open(new, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.writelines(pieces)
        os.replace(new, path)
