"""Notices the mistakes that train wrongly without any error.

`mistakes` lists the warnings. Each check runs in the process that can see its mistake:

    The kernel, before a launch   launch_checks
    Each rank                     the hooks that `rank_checks` lists
    The controller                comparisons, of what the ranks have observed

Checks that need a library's private calls are in that library's backend or integration.
"""
