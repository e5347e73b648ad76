"""Every change that xla_magic makes to another library: declared, checked and then applied."""
