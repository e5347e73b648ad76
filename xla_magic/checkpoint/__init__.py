"""xla_magic.Checkpoint: saves and restores a training loop, in a rank or outside one."""
