"""%xla_export: writes a run as a script and a side file.

The kernel still has the pickle that each recent run was started with. `snapshots` loads that again,
apart from the notebook. `body` then writes what a reader should see as text: imports, the source of
definitions, and small literals. `history` finds that source, `definitions` brings it up to date,
and `rerunning` says where that is not enough. Every other value goes into the `side_file`, and so
do the edits that the notebook made to modules, to libraries and between kept cells. The script
replays those. `script` puts the parts together, and `secrets` keeps secrets out of both files.
"""
