from xla_magic import aliases

aliases.moved(__name__, "serialization.rank_dependent_objects")
