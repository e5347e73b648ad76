"""%xla_export: writes a run's cell, with all that it needs, as a script."""
