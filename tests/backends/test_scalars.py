import torch

from xla_magic.backends.runtime import Runtime


def test_a_kept_scalar_is_read_as_it_was():
    runtime, total = Runtime(None), torch.tensor(2)
    kept = runtime.keep(total)
    total += 1
    assert runtime.is_computed([kept.value])
    runtime.read([kept])
    assert (type(kept.value), kept.value) == (float, 2.0)
