"""The kernel's part of --verify: two runs, and the verdict. It does not open the records."""

import re
import sys
from dataclasses import replace
from typing import Any

from xla_magic import settings
from xla_magic.checks import mistakes
from xla_magic.client import session
from xla_magic.client.handle import Handle
from xla_magic.errors import SpawnError
from xla_magic.options.flags import Options
from xla_magic.state.code.program import Program
from xla_magic.verify.recording import IS_PLAIN, VARIABLE
from xla_magic.views import viewers


def verify(program: Program, options: Options) -> Handle:
    """Print the verdict, or raise SpawnError if the ranks differ from one plain process."""
    options = _without_effects(options)
    ranks, reports, failure = _run(program, replace(options, name="verify: ranks"), None)
    if failure:
        raise failure
    if obstacles := [report["obstacle"] for report in reports if report["obstacle"]]:
        print(f"--verify cannot tell, and compared nothing: {obstacles[0]}")
        return ranks
    # Under SPMD, the one process has as many devices as the ranks had, so that their mesh fits.
    alone = replace(options, nprocs=reports[0]["devices"], device="cpu", hosts="local", put=())
    alone = replace(alone, env={**alone.env, IS_PLAIN: "1"}, display="none", name="verify: plain")
    if options.data_parallel:  # On this backend, the device that it gives the cell is the CPU.
        alone = replace(alone, backend="torch", nprocs=1, spmd=False)
    plain, verdicts, failure = _run(program, alone, [report["record"] for report in reports])
    session.current().runs.last = ranks
    if not verdicts:
        raise failure or SpawnError("The plain process of --verify gave no verdict.")
    for finding in verdicts[0]["findings"]:
        print(f"Warning: {finding}", file=sys.stderr)
    text = verdicts[0]["text"]
    if failure:
        text += "\n" + re.sub(f".*{VARIABLE}.*\n", "", str(failure))  # It offers %xla_recover.
    if verdicts[0]["differs"]:
        raise SpawnError(text, run=ranks.run) from (failure.__cause__ if failure else None)
    print(text)
    return plain


def _without_effects(options: Options) -> Options:
    """Nothing is to be returned, stored or tracked. The usual warnings are for a whole run."""
    env = {**options.env, settings.STORE_RESULTS.name: "0", "WANDB_MODE": "disabled"}
    options = replace(options, out=(), fetch=(), track=(), trace=False, retries=0, time_limit=None)
    in_ = (*options.in_, VARIABLE)
    return replace(options, in_=in_, gather=(VARIABLE,), ignore=mistakes.NAMES, env=env)


def _run(program: Program, options: Options, records: Any) -> tuple[Handle, Any, SpawnError | None]:
    """Run the cell, and give its handle, each rank's report, and the run's error."""
    program.namespace[VARIABLE] = records
    failure = None
    try:
        handle = session.current().submit(program, options)
        try:
            handle.follow(lambda: viewers.choose(handle.run, options.display))
        except SpawnError as error:
            failure = error
    finally:
        del program.namespace[VARIABLE]
    reports = handle.results.get(VARIABLE)
    handle.discard_results()
    return handle, reports, failure
