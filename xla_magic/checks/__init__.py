"""Notices the mistakes that train wrongly without any error.

`mistakes` lists the warnings. Each check runs in the process that can see its mistake:

    The kernel, before a launch   launch_checks, precheck
    Each rank                     batches, curves, habits, lost_writes, models, observations,
                                  overwrites, shares
    The controller                comparisons, of what the ranks have observed

`rank_checks` lists the hooks that a rank runs. Checks that need a library's private calls
are in that library's backend or integration.
"""
