from xla_magic import aliases

aliases.moved(__name__, "backends.torch_xla.gloo_world")
