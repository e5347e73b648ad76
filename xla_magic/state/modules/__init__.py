"""Sends the user's own modules as the notebook has them, and what it has put into libraries.

A rank that simply ran `import config` would miss `config.LR = 0.5` from an earlier cell. So a
module usually goes *by value*: its globals are pickled, and its code does not run again. If that
would be wrong or impossible (`selection`), the rank imports it *afresh*, and then gets edits. Those
come from comparing the module with its *baseline*, which `import_log` took right after its import.

Libraries have no baseline. `library_changes` searches them for what the user's code has put there.
"""
