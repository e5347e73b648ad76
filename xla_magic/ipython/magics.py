"""The magics and their tab completion. They read options and call the Python API."""

from __future__ import annotations
import __future__

import inspect
import re
from collections.abc import Callable
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from xla_magic import api, phrases
from xla_magic.errors import UsageError
from xla_magic.ipython import doctor, run_commands
from xla_magic.options import flags, parsing, words
from xla_magic.state.code import cell_module
from xla_magic.state.code.program import Program
from xla_magic.views import rich

FLAGS = {
    "%%xla_spawn": tuple(flags.FLAGS),
    "%xla_auto": tuple(flags.FLAGS),
    "%xla_logs": ("rank", "item"),
    "%xla_export": ("with-secrets",),
    "%xla_doctor": ("check", "hosts"),
    "%xla_sh": ("hosts",),
    "%xla_put": ("hosts",),
    "%xla_fetch": ("hosts",),
}


def _literal_line_magic(method: Callable[..., Any]) -> Any:
    """Make a line magic that fills in $name by itself, so that a value stays one word."""
    return no_var_expand(line_magic(method))


@magics_class
class XlaMagics(Magics):
    shell: Any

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

    xla_spawn.__doc__ = (inspect.getdoc(xla_spawn) or "").replace("{flags}", flags.help_page())

    @_literal_line_magic
    def xla_status(self, line: str) -> None:
        """Show the dashboard of the latest run, or of another, and any ranks that are kept.

        Usage: %xla_status [RUN]. RUN is a run's name, its id, or -2 for the last but one.
        """
        run_commands.status(self._run(line, "%xla_status"))

    @_literal_line_magic
    def xla_runs(self, line: str) -> None:
        """List this directory's runs, the newest first. Usage: %xla_runs"""
        if self._run(line, "%xla_runs"):
            raise UsageError("%xla_runs takes nothing. %xla_status RUN shows one run.")
        run_commands.runs()

    @_literal_line_magic
    def xla_compare(self, line: str) -> None:
        """Overlay the curves of runs, and show how their cells and small parameters differ.

        Usage: %xla_compare [RUN RUN ...]. Without any, the last two.
        """
        run_commands.compare(self._read(line, "%xla_compare")[0])

    @_literal_line_magic
    def xla_profile(self, line: str) -> None:
        """List a run's costliest lines, each with its cause and the fix.

        Usage: %xla_profile [RUN]
        """
        run_commands.profile(self._run(line, "%xla_profile"))

    @_literal_line_magic
    def xla_logs(self, line: str) -> None:
        """Print the logs of the latest run, or of another.

        Usage: %xla_logs [RUN] [--rank N] [--item N]. RUN is as for %xla_status. --rank may have a
        range, as in 0-3. An item of --each is given by its position from 0, or as in fold=2.
        """
        names, given = self._read(line, "%xla_logs")
        run_commands.logs(" ".join(names), given.get("rank"), given.get("item"))

    @_literal_line_magic
    def xla_wait(self, line: str) -> Any:
        """Wait for the background and detached runs, deliver their results, and raise their errors.

        Usage: %xla_wait [RUN]. Interrupting it leaves the runs going.
        """
        return run_commands.wait(self._run(line, "%xla_wait"), self.shell.user_ns)

    @_literal_line_magic
    def xla_recover(self, line: str) -> None:
        """Put the results that a failed, stopped or earlier run has kept into the notebook.

        Usage: %xla_recover [RUN]. Without RUN, the latest run that has any.
        """
        run_commands.recover(self._run(line, "%xla_recover"), self.shell.user_ns)

    @_literal_line_magic
    def xla_export(self, line: str) -> None:
        """Write the latest run's cell, or another's, as a script with all that it needs.

        Usage: %xla_export FILE.py [RUN] [--with-secrets]. Large values go into FILE.inputs.
        Secrets and values of the environment are written only with --with-secrets.
        """
        names, given = self._read(line, "%xla_export")
        names = [*names, *filter(None, given.values())]
        paths = [name for name in names if name.endswith(".py")] or names[:1]
        if len(paths) != 1:
            raise UsageError("%xla_export takes one file, as in %xla_export train.py [RUN].")
        run = " ".join(name for name in names if name != paths[0])
        run_commands.export(paths[0], run, self.shell.user_ns, with_secrets="with-secrets" in given)

    @_literal_line_magic
    def xla_stop(self, line: str) -> None:
        """Stop the background and detached runs, and free the kept ranks.

        Usage: %xla_stop [RUN]. With RUN, stop that run alone, or free the ranks that it left kept.
        """
        run_commands.stop(self._run(line, "%xla_stop"))

    @_literal_line_magic
    def xla_doctor(self, line: str) -> None:
        """Report the hardware, the versions and who holds the chips, with a fix for each problem.

        Usage: %xla_doctor [--check [a,b]] [--hosts WHICH]. --check also tries the hardware, with
        all checks or those named, which takes a few minutes. Its report is meant for bug reports:
        it holds no secrets, and hides the names of hosts and users.
        """
        names, given = self._read(line, "%xla_doctor")
        if names:
            raise UsageError("%xla_doctor takes only --check [a,b] and --hosts WHICH.")
        doctor.examine(given.get("hosts", "auto"), given.get("check"))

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

    @_literal_line_magic
    def xla_put(self, line: str) -> None:
        """Copy files to every host. Usage: %xla_put PATH... [--hosts WHICH]"""
        paths, given = self._read(line, "%xla_put")
        print(_copied(api.put(*paths, **given), "now on every host"))

    @_literal_line_magic
    def xla_fetch(self, line: str) -> None:
        """Copy files here from the hosts. Usage: %xla_fetch PATH... [--hosts WHICH]"""
        paths, given = self._read(line, "%xla_fetch")
        print(_copied(api.fetch(*paths, **given), "now here"))

    def _read(self, line: str, magic: str) -> tuple[list[str], dict[str, str]]:
        """Give a line's plain words, and its flags with the first word after each."""
        namespace = self.shell.user_ns
        loose, groups = parsing.group(line, FLAGS.get(magic, ()), magic)
        given = {}
        for flag, raw in groups:
            given[flag] = words.expand(raw[0], namespace) if raw else ""
            loose += raw[1:]
        return [words.expand(word, namespace) for word in loose], given

    def _run(self, line: str, magic: str) -> str:
        return " ".join(self._read(line, magic)[0])


def complete(shell: Any, event: Any) -> list[str]:
    """Offer the values of the flag before the cursor, or else the magic's flags."""
    before = event.text_until_cursor.removesuffix(event.symbol).split()
    flag = flags.FLAGS.get(before[-1].removeprefix("--").rstrip("=") if before else "")
    variables = (name for name in shell.user_ns if name not in shell.user_ns_hidden)
    values = flag.type.completions(variables) if flag and not event.symbol.startswith("-") else []
    return values or [f"--{name}" for name in FLAGS.get(event.command, ())]


def program_of(shell: Any, cell: str, *, has_magic_line: bool = True) -> Program:
    futures = shell.compile.flags & __future__.annotations.compiler_flag
    module = cell_module.generate(cell, futures, has_magic_line=has_magic_line)
    return Program(shell.user_ns, module, label=_label(shell))


def _label(shell: Any) -> str:
    """Name the running cell by the history, since IPython's versions count it at other times."""
    inputs = shell.history_manager.input_hist_raw if shell.history_manager else []
    return f"cell In[{len(inputs) - 1}]" if len(inputs) > 1 else "an earlier cell"


def _copied(names: list[str], where: str) -> str:
    listed = phrases.shortened(", ".join(names), 300)
    return f"{phrases.count(len(names), 'file')} {where}: {listed}"
