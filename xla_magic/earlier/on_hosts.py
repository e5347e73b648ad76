from xla_magic import aliases

aliases.moved(__name__, "api")
