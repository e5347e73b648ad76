"""Finds the notebook's resets: writes that leave a value as it was, such as `epoch = 0` again.

Kept ranks get whatever differs from what they were last sent. But they may have moved on from a
value while the notebook's copy stayed the same. If the notebook then runs `epoch = 0`, nothing
differs, and yet the ranks must go back to 0. Only the code shows that.

So each statement of an ordinary cell is read just before it runs, together with the user's
functions that it calls. Reading runs none of that code, and nothing watches it while it runs.
A write is *sure* if it must happen whenever the statement succeeds, and then the ranks get it.
Any other write is a *doubt*, as in `if ask(): epoch = 0`. The ranks keep their own value then,
and warn if it is not the notebook's.

`client.kept` follows the running cell. `reader` goes through one statement as Python would, with a
`scope` for its expressions and a `certainty` of each point. It asks `calls` what libraries'
functions do. `effects` looks up values and collects the writes, and `tracked` knows which objects
the ranks have. `writes` is the record until the next kept cell, which also gives the warning.
"""
