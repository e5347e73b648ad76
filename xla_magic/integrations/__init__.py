"""All that xla_magic knows of a library is in that library's file. None imports its library."""
