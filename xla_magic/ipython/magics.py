"""The magics and their tab completion.

A line magic is an ordinary function, whose docstring is its help. Its parameters say what it takes
from the line: `words` gets the plain words, and `name` gets them as one text. `namespace` gets the
notebook's variables. Each parameter that has a default is a flag. So `logs(name, rank=None)` takes
the line `%xla_logs first --rank 1`.
"""

import __future__

import inspect
import re
from collections.abc import Callable
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from xla_magic import api, phrases
from xla_magic.errors import UsageError
from xla_magic.ipython import doctor, run_commands
from xla_magic.options import flags, parsing, value_types
from xla_magic.state.code import cell_module
from xla_magic.state.code.program import Program
from xla_magic.views import rich


def put(words: list[str], hosts: str = "auto") -> None:
    """Copy files to every host. Usage: %xla_put PATH... [--hosts WHICH]"""
    print(_copied(api.put(*words, hosts=hosts), "now on every host"))


def fetch(words: list[str], hosts: str = "auto") -> None:
    """Copy files here from the hosts. Usage: %xla_fetch PATH... [--hosts WHICH]"""
    print(_copied(api.fetch(*words, hosts=hosts), "now here"))


def _copied(names: list[str], where: str) -> str:
    listed = phrases.shortened(", ".join(names), 300)
    return f"{phrases.count(len(names), 'file')} {where}: {listed}"


LINE_MAGICS: dict[str, Callable[..., Any]] = {
    "xla_status": run_commands.status,
    "xla_runs": run_commands.runs,
    "xla_compare": run_commands.compare,
    "xla_profile": run_commands.profile,
    "xla_logs": run_commands.logs,
    "xla_wait": run_commands.wait,
    "xla_recover": run_commands.recover,
    "xla_export": run_commands.export,
    "xla_stop": run_commands.stop,
    "xla_doctor": doctor.examine,
    "xla_put": put,
    "xla_fetch": fetch,
}


def _flags_of(command: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(command).parameters.values()
    return {
        parameter.name.replace("_", "-"): parameter
        for parameter in parameters
        if parameter.default is not parameter.empty
    }


FLAGS = {"%%xla_spawn": [*flags.FLAGS], "%xla_auto": [*flags.FLAGS], "%xla_sh": ["hosts"]}
FLAGS |= {f"%{name}": [*_flags_of(command)] for name, command in LINE_MAGICS.items()}


@magics_class
class XlaMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        for name, command in LINE_MAGICS.items():
            self.magics["line"][name] = self._line_magic(f"%{name}", command)

    @no_var_expand
    @cell_magic
    def xla_spawn(self, line: str, cell: str) -> Any:
        """Run this cell once on every TPU core, each in a process of its own.

        Example::

            %%xla_spawn --nprocs 8 --out model --gather accuracy
            model = Net().to(device)
            ...

        The cell is given `rank`, `local_rank`, `world_size` and `device`. The notebook's imports,
        functions, classes and data that it uses go along by themselves. What it sets stays in the
        ranks, unless you ask for it with --out or --gather.

        {flags}

        Values may come from the notebook: --nprocs $n, --timeout {60 * minutes}.
        See also %xla_runs, %xla_status, %xla_logs, %xla_wait, %xla_stop, %xla_recover and
        xla_magic.log.
        """
        options = parsing.from_line(line, self.shell.user_ns)
        handle, _ = api.start(program_of(self.shell, cell), options)
        return None if options.background else rich.last_value(handle.last_expression)

    xla_spawn.__doc__ = (inspect.getdoc(xla_spawn) or "").replace("{flags}", flags.HELP)

    @line_magic
    def xla_sh(self, line: str) -> None:
        """Run a shell command on every host, as `!` does on this one.

        Usage: %xla_sh [--hosts WHICH] COMMAND
        """
        match = re.fullmatch(r"\s*(?:--hosts[= ]\s*(\S+))?(.*)", line, re.DOTALL)
        assert match
        by_output: dict[str, list[str]] = {}
        for host, output in api.shell(match[2], match[1] or "auto").items():
            by_output.setdefault(output, []).append(host)
        for output, hosts in by_output.items():
            print(f"--- {', '.join(hosts)}\n{output}", end="")

    def _line_magic(self, magic: str, command: Callable[..., Any]) -> Any:
        def run(line: str) -> Any:
            return command(**_arguments(magic, command, line, self.shell.user_ns))

        run.__doc__ = command.__doc__
        return no_var_expand(run)  # It fills in $name by itself, so that a value stays one word.


def _arguments(
    magic: str, command: Callable[..., Any], line: str, namespace: dict[str, Any]
) -> dict[str, Any]:
    known = _flags_of(command)
    loose, groups = parsing.group(line, known, magic)
    given: dict[str, Any] = {"namespace": namespace}
    for flag, raw in groups:
        value: bool | str = True
        if known[flag].default is not False:
            value = parsing.expand(raw.pop(0), namespace) if raw else ""
        if given.setdefault(known[flag].name, value) != value:
            raise UsageError(f"--{flag} is given twice. Keep one.")
        loose += raw
    given["words"] = [parsing.expand(word, namespace) for word in loose]
    given["name"] = " ".join(given["words"])
    wanted = inspect.signature(command).parameters.keys()
    if loose and wanted.isdisjoint({"name", "words"}):
        raise UsageError(f"{magic} does not take {loose[0]!r}. See {magic}?")
    return {name: given[name] for name in wanted & given}


def complete(shell: Any, event: Any) -> list[str]:
    """Offer the values of the flag before the cursor, or else the magic's flags."""
    before = event.text_until_cursor.removesuffix(event.symbol).split()
    flag = before[-1].rstrip("=") if before else ""
    values = list(value_types.KNOWN.get(flag, ()))
    if flags.CHECKS.get(flag.removeprefix("--")) is value_types.names:
        values = [name for name in shell.user_ns if name not in shell.user_ns_hidden]
    if values and not event.symbol.startswith("-"):
        return values
    return [f"--{name}" for name in FLAGS.get(event.command, ())]


def program_of(shell: Any, cell: str, *, has_magic_line: bool = True) -> Program:
    futures = shell.compile.flags & __future__.annotations.compiler_flag
    module = cell_module.generate(cell, futures, has_magic_line=has_magic_line)
    # The history names the running cell, since IPython's versions count it at other times.
    inputs = shell.history_manager.input_hist_raw if shell.history_manager else []
    label = f"cell In[{len(inputs) - 1}]" if len(inputs) > 1 else "an earlier cell"
    return Program(shell.user_ns, module, label=label)
