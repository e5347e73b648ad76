"""Every warning that has a name, with all of its words.

docs/reference/warnings.md describes them to users. Code that notices a mistake only names an entry,
and gives the values in its braces:

    rank.warn(mistakes.SAME_ORDER.warning(place=rank.place()))

Every layer imports this module, so it imports only from protocol/.
"""

from typing import NamedTuple

from xla_magic.protocol.events import Notice


class Entry(NamedTuple):
    name: str
    """What --ignore takes. Entries that are cases of one mistake share it."""
    problem: str
    fix: str = ""
    about: str = ""
    """Of the warnings that have the same name and are about the same thing, a run shows one."""

    def warning(self, **values: object) -> Notice:
        text = f"{self.problem} {self.fix}".rstrip().format(**values)
        return Notice(f"{text} [{self.name}]", "warning", self.name, self.about.format(**values))


# Data

SAME_BATCHES = Entry(
    "same-batches",
    "Every rank reads the same samples ({place}), so they repeat each other's work.",
    "Give the DataLoader sampler=DistributedSampler(data, world_size, rank), and drop "
    "shuffle=True. Begin each epoch with loader.sampler.set_epoch(epoch).",
)
SAME_STREAM = SAME_BATCHES._replace(
    fix="A stream takes no sampler. In its __iter__, keep itertools.islice(samples, rank, None, "
    "world_size). For Hugging Face's, use split_dataset_by_node(data, rank, world_size)."
)
SAME_IN_WORKERS = Entry(
    "same-in-workers",
    "The DataLoader's workers give the same batches ({place}), since each reads the whole stream.",
    "Use num_workers=1. Or in __iter__, take worker = torch.utils.data.get_worker_info(), and keep "
    "itertools.islice(samples, worker.id, None, worker.num_workers).",
)
SAME_ORDER = Entry(
    "same-order",
    "This epoch has the last one's order ({place}), so the data are shuffled only once.",
    "Begin each epoch with sampler.set_epoch(epoch).",
)
EMPTY_LOADER = Entry(
    "empty-loader",
    "This loop gets no batches ({place}), since a ParallelLoader serves one pass only.",
    "Use MpDeviceLoader(loader, device), which begins again each epoch.",
)

# Training

NO_SYNC = Entry(
    "no-sync",
    "Over {count} {things} have passed with no sync ({place}). XLA only records them, and will "
    "compile them all as one graph, which takes minutes.",
    "End each step with torch_xla.sync(), or take the batches from MpDeviceLoader.",
    about="{place}",
)
LONE_READ = Entry(
    "lone-read",
    "This would hang on a TPU: only {ranks} read a value that waits on a collective ({place}).",
    "Call torch_xla.sync() on every rank before it.",
    about="{place}",
)
DIVERGED_RESULT = Entry(
    "diverged",
    "`{name}` differs between the ranks, and --out returns only rank {rank}'s.",
    "{remedy} For FSDP shards, use --gather.",
    about="weights",
)
DIVERGED_FILE = Entry(
    "diverged",
    "The ranks' weights differ, and {path} gets only one rank's ({place}).",
    "{remedy}",
    about="weights",
)
DIVERGED = DIVERGED_FILE._replace(problem="The ranks' weights differ, so each trains alone.")
REMEDY_FOR_RATES = (
    "Their learning rates differ ({rate:.3g} on rank {rank}, {other_rate:.3g} on rank {other}). "
    "Step the scheduler on every rank, and give it a value that they share, such as "
    "xm.mesh_reduce('loss', loss, sum)."
)
REMEDY_FOR_SEEDS = (
    "Their gradients are averaged, so they began with different weights, or some changed them "
    "alone. Seed alike before you build the model, or call xm.broadcast_master_param(model)."
)
REMEDY_FOR_PLAIN_STEP = "Use xm.optimizer_step(optimizer) or DDP, not a plain optimizer.step()."
ON_HOST = Entry(
    "on-host", "This trains on the host's CPU ({place}), while the device is idle.", "{remedy}"
)
ON_HOST_UNSPLIT = ON_HOST._replace(
    fix="{remedy} If the cell is written for one GPU, also add --data-parallel."
)
REMEDY_FOR_DEVICE_LINE = "Each rank is given its `device`, so delete {line}."
REMEDY_FOR_OTHER_LINE = "Write `{name} = device` in place of {line}."
REMEDY_FOR_VARIABLE = "`{name}` is the CPU. Begin the cell with `{name} = device`."
REMEDY_FOR_MODEL = "Move the model and each batch with .to(device)."
STILL_SCALED = Entry(
    "still-scaled",
    "This step ({place}) takes gradients that a GradScaler has scaled up, so the weights explode.",
    "Drop the scaler, and call loss.backward(). Autocast to bfloat16 needs none.",
)
NO_GRADIENTS = Entry(
    "no-gradients",
    "The optimizer ({place}) has no gradients, so it trains nothing.",
    "If it was made for an earlier model, create it in the cell.",
)
NOT_FINITE = Entry(
    "not-finite",
    "`{name}` is {value} at {moment} on rank {rank}{where}.",
    "Lower the learning rate, or look for a division by 0 or NaN in the data.",
    about="{name}",
)
ONE_DEVICE = Entry(
    "one-device",
    "Lightning was given devices=1, so every rank trains alone on all the data.",
    "Use devices='auto' to train together.",
)
PRECISION = Entry(
    "precision",
    "This computes in float32, although bfloat16 was asked for. torch_xla read {variable} when "
    "these ranks got their first XLA tensor, and it was set later, as by "
    "Accelerator(mixed_precision='bf16').",
    "Drop that setting, and run the forward pass within "
    "torch.autocast('xla', dtype=torch.bfloat16), which keeps the weights in float32.",
)
CUDA_AUTOCAST = Entry(
    "precision",
    "CUDA's autocast does nothing on XLA ({place}), so this computes in float32.",
    "Use torch.autocast('xla', dtype=torch.bfloat16), with no GradScaler.",
)
# These two take their fix from the profile, which has one for each kind of cost.
RECOMPILES = Entry(
    "recompiles",
    "XLA compiles a new graph at every step ({where}: {code}), which is slow{detail}.",
    "{fix}",
    about="{where}",
)
SLOW = Entry(
    "slow",
    "So far, {share:.0%} of the time in this cell is avoidable ({where}: {code}): {cause}.",
    "{fix} %xla_profile {run} has more.",
)

# Results

NOT_SAVED = Entry(
    "not-saved",
    "xm.save did not write {path}, since only the master writes, and rank {rank} is not it "
    "({place}).",
    "Call it on every rank with one path, or give master_only=False.",
    about="{place}",
)
SAVE_AWAITED = Entry(
    "not-saved",
    "torch.load may have read an older {path} ({place}). It waited in vain for the master, the "
    "one rank that xm.save lets write.",
    "Call xm.save on every rank, and then xm.rendezvous('saved').",
    about="{place}",
)
ONE_SHARD = Entry(
    "one-shard",
    "This saves one rank's shard of an FSDP model, and the others are lost ({place}).",
    "Use xm.save({{'model': model.state_dict(), 'shard_metadata': model.get_shard_metadata()}}, "
    "f'shard-{{rank}}.pt', master_only=False). To join them, call "
    "torch_xla.distributed.fsdp.consolidate_sharded_model_checkpoints('shard-', '*.pt').",
)
SAME_PATH = Entry(
    "same-path",
    "Several ranks write different contents to {path} ({place}), and overwrite each other.",
    "Join their values with xla_magic.gather(values, loader), and write them `if rank == 0`. Or "
    "put the rank into the file's name.",
    about="{place}",
)
MODEL_NOT_RETURNED = Entry(
    "not-returned",
    "`{name}` was trained in the ranks but not returned, so the notebook's `{name}` is still "
    "untrained.",
    "Add --out {name}.",
)
ARGUMENT_NOT_RETURNED = MODEL_NOT_RETURNED._replace(
    fix="Return it from the function, or save it there."
)
SCHEDULER_NOT_RETURNED = Entry(
    "not-returned",
    "--out brings back `{optimizer}` but not its scheduler's count of steps, so `{name}` will "
    "still hold the old one.",
    "Add `{name}` to --out.",
)
RESULT_NOT_SET = Entry(
    "not-returned",
    "{flag} {name} cannot come back, since the cell does not set it on {ranks}.",
    "Set it on every rank.",
)
RESULT_DELETED = Entry(
    "not-returned", "{flag} {name} cannot come back, since line {line} deletes it."
)
RESULT_UNPICKLABLE = Entry(
    "not-returned",
    "{flag} {name} cannot come back, since line {line} makes it {what}, which cannot be pickled.",
)
LOST_WRITE = Entry(
    "lost-write",
    "The ranks changed their copies of `{name}`{where}, and the notebook's stays as it was.",
    "Add --out {name} for rank {rank}'s, or --gather {name} for every rank's.",
    about="{name}",
)
LOST_WRITE_IN_FUNCTION = LOST_WRITE._replace(fix="Return it from the function.")
LOST_WRITE_UNSURE = LOST_WRITE._replace(
    fix="The results are too large to search for it. If it is not among them, return it too."
)
LOST_SHARED_MEMORY = Entry(
    "lost-write",
    "`{name}` is in shared memory, but each rank gets a copy, so what they write to it stays "
    "there.",
    "Return it with --gather, or use np.memmap.",
)
OUT_DIFFERS = Entry(
    "out-differs",
    "`{name}` differs between the ranks, and --out returns only rank {rank}'s.",
    "For values by sample, use xla_magic.gather({name}, loader). For each rank's own, use "
    "--gather {name}.",
    about="{name}",
)
LOCAL_METRIC = Entry(
    "local-metric",
    "This metric's compute() ({place}) gives each rank the score of its own batches only.",
    "For the score of all batches, begin the cell with "
    "torch.distributed.init_process_group('xla', init_method='xla://').",
)
TRIAL_SUGGESTS = Entry(
    "copied-trial",
    "The ranks have copies of the trial ({place}), so every trial gets the same values.",
    "Call trial.suggest_... in the notebook, and pass the values on.",
    about="trial",
)
TRIAL_REPORTS = Entry(
    "copied-trial",
    "The ranks have copies of the trial ({place}), so the study never hears of this.",
    "Return it, and report it in the notebook.",
    about="trial",
)
UNDEFINED_NAME = Entry(
    "undefined-name",
    "`{name}` (line {line}) is defined neither in the cell nor in the notebook.{suggestion}",
)
HIDDEN_NAME = Entry(
    "hidden-name",
    "The notebook's `{name}` is hidden by each rank's own.",
    "To use the notebook's, add --in {name}.",
)

_ENTRIES = [value for value in globals().values() if isinstance(value, Entry)]
NAMES = tuple(dict.fromkeys(entry.name for entry in _ENTRIES))
