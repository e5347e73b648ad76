from xla_magic import aliases

aliases.moved(__name__, "worker.frontend.matplotlib_backend")
