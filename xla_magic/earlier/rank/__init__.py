from types import ModuleType

from xla_magic import aliases


def __getattr__(name: str) -> ModuleType:
    return aliases.submodule(__name__, name)
