"""The likely cause of a difference, the findings beside the verdict, and the advice for each."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from xla_magic.verify.records import RankRecord

_OWN_GRADIENT = "Each rank steps with its own gradient. Use xm.optimizer_step(optimizer), or DDP."
OWN_WEIGHTS = "Seed all ranks alike until the model is built, or call xm.broadcast_master_param."
OWN_RATE = "Step the scheduler on all ranks, with one value such as xm.mesh_reduce('l', loss, sum)."
FALLING_RATE = "Step the scheduler once, not once for each rank. Leave it out of prepare()."
PREPARED_PLATEAU = """The rate differs from one plain process's: Accelerate steps a prepared
ReduceLROnPlateau once for each rank, so it sees epochs with no gain. Leave it out of prepare()."""
ROUNDED = """The weights' dtype rounds it away. Keep the weights in float32, without XLA_USE_BF16,
and compute under torch.autocast(device.type, torch.bfloat16)."""
OTHER_START = "the model begins with other weights. Build it on the CPU, and then move it."
OTHER_DATA = "the ranks' data could not be joined. Use a DataLoader, or slices of tensors."
_CLIPPING = """Each rank clips its own gradient. Use DDP, or average before you clip, and step with:
    xm.reduce_gradients(optimizer); clip_grad_norm_(...); optimizer.step()"""
_GATHERING = """To compare samples across ranks, gather all embeddings with
torch_xla.core.functions.all_gather, and multiply the whole batch's loss by world_size.
Without XLA, use torch.distributed.nn.all_gather, and no factor."""
_NO_GRADIENT = f"The ranks have no gradient there, and all_gather passes none back.\n{_GATHERING}"
_TOO_SMALL = "Make the loss a mean over the rank's batch: not a sum, and not divided by world_size."
_TOO_LARGE = """Average the gradients over the ranks, and do not multiply the loss by world_size.
The Trainer may do so, unless you give it average_tokens_across_devices=False."""
_UNEQUAL = f"""The mean of the ranks' losses is not the joined batch's. With unequal numbers of
tokens, or class weights, divide its sum by xm.all_reduce("sum", count) / world_size.
Clip after averaging.
{_GATHERING}"""
_SAMPLER = "Use sampler=DistributedSampler(data, world_size, rank), or data[rank::world_size]."
_SEEDS = """Once the model and any trainer are made, add:
    torch.manual_seed(1 + rank)"""
_XLA_SEEDS = f"{_SEEDS}; import torch_xla; torch_xla.manual_seed(1 + rank)"
_BUFFERS = """Shuffle the data, or use nn.GroupNorm. Or, before you validate or save:
    for buffer in filter(torch.is_floating_point, model.buffers()):
        {}"""
_XLA_MEAN = 'xm.all_reduce("sum", [buffer], scale=1 / world_size)'
_TORCH_MEAN = "torch.distributed.all_reduce(buffer.div_(world_size))"


def cause(
    ranks: list[RankRecord], actual: list[Tensor], expected: list[Tensor], slack: float
) -> str:
    """Say why the ranks' gradients may differ from the plain process's, and what to do."""
    pairs = list(zip(actual, expected, strict=True))
    size = math.hypot(*map(norm, expected))
    if any(norm(wanted) > slack * size and not value.any() for value, wanted in pairs):
        return _NO_GRADIENT
    if _clips_alone(ranks):
        return _CLIPPING
    factor = math.hypot(*map(norm, actual)) / (size or math.inf)
    rest = math.hypot(*(norm(value - factor * wanted) for value, wanted in pairs))
    if rest < slack * factor * size:
        advice = _TOO_SMALL if factor < 1 else _TOO_LARGE
        return f"On the ranks it is {factor:.3g} times as large. {advice}"
    return _UNEQUAL


def why_own(ranks: list[RankRecord]) -> str:
    """Say why the ranks' gradients may differ from each other, and what to do."""
    return _CLIPPING if ranks[0].clipped_norms else _OWN_GRADIENT


def find(ranks: list[RankRecord]) -> Iterator[str]:
    """Give the mistakes that the comparison does not show."""
    if len(ranks) == 1:
        return
    seeds = _XLA_SEEDS if ranks[0].is_xla else _SEEDS
    buffers = _BUFFERS.format(_XLA_MEAN if ranks[0].is_xla else _TORCH_MEAN)
    first, *others = [record.noise | record.dropout for record in ranks]
    for place, numbers in first.items():
        theirs = [draws.get(place, numbers[:0]) for draws in others]
        if len(numbers) > 1 and all(map(numbers.equal, theirs)):
            yield f"All ranks draw the same random numbers ({place}). {seeds}"
            break
    if place := ranks[0].sync_batch_norm:
        yield f"SyncBatchNorm syncs on CUDA only ({place}), so each rank has its own. {buffers}"
    elif places := [place for place in ranks[0].statistics if _statistics_differ(ranks, place)]:
        yield f"BatchNorm's statistics differ much between the ranks ({places[0]}). {buffers}"
    inputs = {tuple(step.inputs for step in record.steps) for record in ranks}
    if len(inputs) == 1 and ranks[0].input_shapes:
        yield f"All ranks train on the same batches. {_SAMPLER}"
    if _clips_alone(ranks):
        yield _CLIPPING


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs(), dtype=torch.float64))


def _clips_alone(ranks: list[RankRecord]) -> bool:
    by_call = zip(*(map(float, record.clipped_norms) for record in ranks), strict=False)
    return any(max(norms) > 1.001 * min(norms) for norms in by_call)


def _statistics_differ(ranks: list[RankRecord], place: str) -> bool:
    """Say whether the ranks' means and deviations lie further apart than chance would put them."""
    notes = [record.statistics[place] for record in ranks if place in record.statistics]
    means, variances, rows = zip(*notes, strict=True)
    spread = torch.stack(means).var(0) + torch.stack(variances).sqrt().var(0)
    return bool(spread.sum() > (0.25 + 8 / min(rows)) * torch.stack(variances).mean(0).sum())
