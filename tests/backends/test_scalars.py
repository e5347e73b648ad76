import torch

from xla_magic.backends.runtime import Scalars


def test_a_kept_scalar_is_read_as_it_was():
    scalars, total = Scalars(), torch.tensor(2)
    kept = scalars.keep(total)
    total += 1
    assert scalars.is_computed(kept)
    scalars.read([kept])
    assert (kept.is_read, kept.value) == (True, 2.0)
