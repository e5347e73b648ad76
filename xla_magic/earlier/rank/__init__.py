import functools

from xla_magic import aliases

__getattr__ = functools.partial(aliases.submodule, __name__)
