"""The magics. They read options and call the Python API."""

from __future__ import annotations
import __future__

import functools
import inspect
import os
import re
import sys
from typing import Any

from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from xla_magic import api, phrases
from xla_magic.client import session
from xla_magic.client.handle import RunHandle
from xla_magic.client.program import Program
from xla_magic.errors import UsageError
from xla_magic.ipython import doctor
from xla_magic.options import flags, parsing, words
from xla_magic.options.value_types import parse_ranks
from xla_magic.serialization import cell_module
from xla_magic.store import history
from xla_magic.store.run import Run
from xla_magic.views import rich, stored_logs, viewers

FLAGS = {
    "%%xla_spawn": tuple(flags.FLAGS),
    "%xla_logs": ("rank",),
    "%xla_doctor": ("check", "hosts"),
    "%xla_sh": ("hosts",),
    "%xla_put": ("hosts",),
    "%xla_fetch": ("hosts",),
}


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
        See also %xla_status, %xla_logs, %xla_wait, %xla_stop, %xla_doctor and xla_magic.log.
        """
        shell = self.shell
        options = parsing.from_line(line, shell.user_ns)
        futures = shell.compile.flags & __future__.annotations.compiler_flag
        program = Program(shell.user_ns, cell_module.generate(cell, futures), label=_label(shell))
        handle, _ = api.start(program, options)
        return None if options.background else rich.last_value(handle.last_expression)

    xla_spawn.__doc__ = inspect.cleandoc(xla_spawn.__doc__ or "").replace(
        "{flags}", flags.help_page()
    )

    @no_var_expand
    @line_magic
    def xla_status(self, line: str) -> None:
        """Show the dashboard of the latest run, or of another, and any ranks that are kept.

        Usage: %xla_status [RUN]. RUN is a run's id, the end of one, or -2 for the last but one.
        """
        names, _ = self._read(line, "%xla_status")
        run = self._find(names)
        if run:
            viewers.show_once(run)
        print(f"Run {run.id}" if run else "No run has been made in this directory.")
        for handle in session.current().unjoined:
            print(f"Background run {handle.run.id}: {handle.run.state}. %xla_wait joins it.")
        if kept := session.current().kept:
            print(kept.loss() or f"{kept.describe()}. %xla_stop frees them.")

    @no_var_expand
    @line_magic
    def xla_logs(self, line: str) -> None:
        """Print the logs of the latest run, or of another.

        Usage: %xla_logs [RUN] [--rank N]. RUN is as for %xla_status. N may be a range, as in 0-3.
        """
        names, given = self._read(line, "%xla_logs")
        run = self._find(names)
        if run is None:
            raise UsageError("No run has been made in this directory.")
        ranks = parse_ranks(given["rank"]) if "rank" in given else None
        sys.stdout.write(stored_logs.text(run, ranks))

    @no_var_expand
    @line_magic
    def xla_wait(self, line: str) -> Any:
        """Wait for the background runs, deliver their results, and raise their errors.

        Usage: %xla_wait [RUN]. Interrupting it leaves the runs going.
        """
        handles = self._background(line, "%xla_wait")
        if not handles:
            print("No background run is waiting to be joined.")
            return None
        for handle in handles:
            handle.follow(functools.partial(viewers.choose, handle.run, handle.options.display))
        return rich.last_value(handles[-1].last_expression)

    @no_var_expand
    @line_magic
    def xla_stop(self, line: str) -> None:
        """Stop the background runs and free the kept ranks.

        Usage: %xla_stop [RUN]. With RUN, stop that run alone.
        """
        if words.split(line):
            for handle in self._background(line, "%xla_stop"):
                handle.stop()
                print(f"Run {handle.run.id}: {handle.run.state}.")
        else:
            ended = api.stop()
            print(f"Stopped {phrases.listed(ended)}." if ended else "Nothing is running or kept.")

    @no_var_expand
    @line_magic
    def xla_doctor(self, line: str) -> None:
        """Report the hardware, the versions and who holds the chips, with a fix for each problem.

        Usage: %xla_doctor [--check] [--hosts WHICH]. --check also starts every rank, twice, and
        tests a collective. The output holds no secrets, and is meant for bug reports.
        """
        names, given = self._read(line, "%xla_doctor")
        if names or given.get("check"):
            raise UsageError("%xla_doctor takes only --check and --hosts WHICH.")
        doctor.examine(given.get("hosts", "auto"))
        if "check" in given:
            doctor.self_test(given.get("hosts", "auto"))

    @line_magic
    def xla_sh(self, line: str) -> None:
        """Run a shell command on every host, as `!` does on this one.

        Usage: %xla_sh [--hosts WHICH] COMMAND
        """
        found = re.fullmatch(r"\s*(?:--hosts[= ]\s*(\S+))?(.*)", line, re.DOTALL)
        assert found
        by_output: dict[str, list[str]] = {}
        for host, output in api.shell(found[2], found[1] or "auto").items():
            by_output.setdefault(output, []).append(host)
        for output, hosts in by_output.items():
            print(f"--- {', '.join(hosts)}\n{output}", end="")

    @no_var_expand
    @line_magic
    def xla_put(self, line: str) -> None:
        """Copy files to every host. Usage: %xla_put PATH... [--hosts WHICH]"""
        paths, given = self._read(line, "%xla_put")
        print(_copied(api.put(*paths, **given), "now on every host"))

    @no_var_expand
    @line_magic
    def xla_fetch(self, line: str) -> None:
        """Copy files here from the hosts. Usage: %xla_fetch PATH... [--hosts WHICH]"""
        paths, given = self._read(line, "%xla_fetch")
        print(_copied(api.fetch(*paths, **given), "now here"))

    def _read(self, line: str, magic: str) -> tuple[list[str], dict[str, str]]:
        loose, groups = parsing.group(line, FLAGS.get(magic, ()), magic)
        given = {flag: "".join(raw[:1]) for flag, raw in groups}
        loose += [word for _, raw in groups for word in raw[1:]]
        namespace = self.shell.user_ns
        return [words.expand(word, namespace) for word in loose], {
            flag: words.expand(word, namespace) for flag, word in given.items()
        }

    def _find(self, names: list[str]) -> Run | None:
        if not names:
            return api.last_run()
        directory = history.find(os.getcwd(), " ".join(names))
        return session.current().open_run(directory)

    def _background(self, line: str, magic: str) -> list[RunHandle]:
        names, _ = self._read(line, magic)
        if not names:
            return session.current().unjoined
        directory = history.find(os.getcwd(), " ".join(names))
        if found := [
            handle for handle in session.current().unjoined if handle.run.directory == directory
        ]:
            return found
        raise UsageError(f"Run {directory.name} is not one of this kernel's background runs.")


def _label(shell: Any) -> str:
    """From the history, since IPython versions differ in when they count a cell."""
    inputs = shell.history_manager.input_hist_raw if shell.history_manager else []
    return f"cell In[{len(inputs) - 1}]" if len(inputs) > 1 else "an earlier cell"


def _copied(names: list[str], where: str) -> str:
    return (
        f"{phrases.count(len(names), 'file')} {where}: {phrases.shortened(', '.join(names), 300)}"
    )
