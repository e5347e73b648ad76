from xla_magic import aliases

aliases.moved(__name__, "state.pickle.rank_dependent_objects")
