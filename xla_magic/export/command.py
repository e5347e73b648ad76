"""Finds what a run was started with, and writes the script and its side file."""

import ast
import builtins
import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from xla_magic import phrases, system
from xla_magic.client import prepare
from xla_magic.client.launches import Launch
from xla_magic.client.session import Session
from xla_magic.errors import UsageError
from xla_magic.export import side_file
from xla_magic.export.script import Launched, Script, ScriptPaths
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
    paths = ScriptPaths(Path(path).expanduser())
    _check_paths(paths)
    cells, warnings = _cells(session, run, namespace)
    script = Script(namespace, session.imports, paths, cells, with_secrets=with_secrets)
    at_start = system.environment_at_start()
    environment = {name: text for name, text in os.environ.items() if at_start.get(name) != text}
    text = script.text(run.id, environment)
    if paths.script.stem in {name.partition(".")[0] for name in script.body.imports.modules}:
        raise UsageError(f"{path} would hide the module {paths.script.stem}. Choose another name.")
    try:
        mode = 0o600 if with_secrets else 0o666
        _replace(paths.side_file, script.body.side_file.write, mode)
        _replace(paths.script, lambda file: file.write(_signed(text.encode())), mode)
    except OSError as error:
        raise UsageError(f"{path} could not be written: {error.strerror}.") from None
    what = f"run {run.id}"
    if len(cells) > 1:
        what += f" and the {phrases.count(len(cells) - 1, 'kept cell')} before it"
    notes = script.notes()
    if script.body.redactor.lookups or script.unwritten:
        notes.append("No secret or value of the environment was written. --with-secrets does that.")
    return [
        f"Wrote {path} from {what}. Run it with: python {path}",
        *notes,
        *warnings,
        *script.warnings,
    ]


def _cells(
    session: Session, run: Run, namespace: dict[str, Any]
) -> tuple[list[Launched], list[str]]:
    """Give the run's cell, after the earlier cells of the same kept ranks. Also give warnings."""
    last = session.launches.get(run.id) or _stored(run)
    launches = {name: session.launches.get(name) for name in last.earlier} | {run.id: last}
    if not last.inputs and not last.flags.get("keep"):
        return _with_present_values(session, run, last, namespace)
    cells = []
    warnings = []
    for name, launch in launches.items():
        if not (launch and launch.inputs):
            raise UsageError(
                f"Run {run.id} went on in kept ranks, and this kernel no longer has what each of "
                "their cells was started with. Run those cells again, and export the last."
            )
        cell = Launched(launch.source, launch.compiler_flags, launch.flags, launch.inputs.buffers())
        earlier = launch is not last and session.runs.open(run.directory.with_name(name))
        if earlier and earlier.cause and launch.source:
            # The cells after it count on the variables that it took along.
            cell = Launched("pass  # This cell did not succeed.\n", 0, {"keep": True}, cell.buffers)
            warnings.append(
                f"Warning: the kept cell of run {name} did not succeed, and is left out."
            )
        cells.append(cell)
    return cells, warnings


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
) -> tuple[list[Launched], list[str]]:
    gone = f"This kernel no longer has what run {run.id} was started with"
    if not launch.source or any(
        type(axis) is int for axis in launch.flags.get("each", {}).values()
    ):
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
    return [Launched(launch.source, cell.flags, launch.flags, packed.buffers)], [warning]


def _check_paths(paths: ScriptPaths) -> None:
    if paths.script.suffix != ".py":
        raise UsageError(f"A script's name ends in .py, as in %xla_export train.py: {paths.script}")
    if not paths.script.parent.is_dir():
        raise UsageError(f"There is no folder {paths.script.parent}. Make it first.")
    why = "was not written by %xla_export"
    if os.path.lexists(paths.script):
        text = _start_of(paths.script, 1 << 26)
        if text != _signed(text.partition(b"\n")[2]):
            why = "has been edited since its export" if text.startswith(_MARK.encode()) else why
            raise UsageError(f"{paths.script} {why}, so it stays. Choose another name, or move it.")
    elif os.path.lexists(paths.results):
        raise UsageError(f"The script would overwrite {paths.results}. Choose another name.")
    is_ours = _start_of(paths.side_file, len(side_file.MARK)) == side_file.MARK
    if os.path.lexists(paths.side_file) and not is_ours:
        raise UsageError(f"{paths.side_file} {why}, so it stays. Choose another name, or move it.")


def _start_of(path: Path, size: int) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size)
    return b""


def _signed(text: bytes) -> bytes:
    return f"{_MARK}{hashlib.sha256(text).hexdigest()[:12]}\n".encode() + text


def _replace(path: Path, write: Callable[[IO[bytes]], object], mode: int) -> None:
    """Write a new file and rename it, since a script that is running has mapped the old one."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".xla-export-") as folder:
        new = os.path.join(folder, path.name)
        with open(os.open(new, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            write(file)
        os.replace(new, path)
