"""The profiler: it tells which of the user's lines a rank's time goes to, and why.

An ordinary profiler misleads under XLA, which only records operations and runs them later. All
the time would seem to be in `torch_xla.sync()`, although the line to mend is elsewhere.

The terms:

    cause     A line of the user's, and a kind of cost. Every second is charged to one.
    section   A wait that passes through one of our patches, and so is timed exactly: a sync, a
              read of a value, a batch from a loader, or a collective. A prompt is a section too,
              but its time is the user's, and is left out of the report.
    sample    A look at the rank's stack, from another thread. The time outside sections is shared
              out in proportion to the samples, so the parts add up to the whole.
    site      A place in the code at which graphs are run. Its first few compilations are normal.
              Later ones are recompilations, and are charged to the line that changed the graph.

For example:

    1  for batch in loader:          A section. Its time is (line 1, INPUT).
    2      x = batch.to(device)      The shapes are noted, and are new at each step.
    3      text = decode(x)          Samples land here: (line 3, HOST).
    4      torch_xla.sync()          A section and a site. Waiting is (line 4, DEVICE), the first
                                     compilation (line 4, COMPILE), the rest (line 2, SHAPE).

Begin with `clock`, the hook that times sections and makes the report. It keeps its totals in an
`account`, and is helped by `sampling` and `recompiles`. `traces` is --trace.
store/profile.py joins the ranks' reports into advice.
"""
