"""Gives XLA:CPU the collectives that it lacks, so that N processes are a world of N.

The replacements sit under xla_model, at the native bindings and at the functional collectives, so
torch_xla's own argument handling, autograd, DDP and FSDP run as they do on a TPU. Each one
fetches its tensors to the host, exchanges them over gloo, and places the results on the device.
A method named `_xla_...` takes the arguments of the native binding of that name.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor

from xla_magic.backends.torch_xla.gloo_world import Call, GlooWorld
from xla_magic.backends.torch_xla.laziness import Laziness
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.watching import move

Groups = Sequence[Sequence[int]]
_XLAC = torch_xla._XLAC
_KINDS = {"product": "mul", "band": "and", "bor": "or"}
_libraries: list[Any] = []
"""A library's registrations end when it is collected."""


def install(
    world: GlooWorld, laziness: Laziness, flush: Callable[[], None], patcher: Patcher
) -> None:
    collectives = _Collectives(world, laziness, flush)

    def describe_world(editor: Editor) -> None:
        editor.replace("_WORLD_SIZE", world.size)
        editor.replace("_ORDINAL", world.rank)
        editor.replace("process_index", lambda: world.rank)
        for name in ("global_device_count", "global_runtime_device_count", "process_count"):
            editor.replace(name, lambda: world.size)

    def replace_bindings(editor: Editor) -> None:
        for path in catalog.XLA_CPU_COLLECTIVES.targets:
            method = getattr(collectives, path.removeprefix("_XLAC."))
            editor.replace(path, torch.compiler.disable(method))  # Nor is native code traced.

    patcher.apply(catalog.XLA_CPU_WORLD, describe_world)
    patcher.apply(catalog.XLA_CPU_COLLECTIVES, replace_bindings)
    patcher.replace(catalog.XLA_CPU_RENDEZVOUS, collectives.rendezvous)
    patcher.apply(catalog.XLA_CPU_COMPILE, collectives.keep_out_of_graphs)
    patcher.apply(catalog.XLA_CPU_FUNCTIONAL, lambda _: collectives.take_over_functional())


class _Rehearsal(threading.local):
    operations: list[str] | None = None
    """The collectives met so far, while torch.compile runs a graph only to study it."""


class _Collectives:
    def __init__(self, world: GlooWorld, laziness: Laziness, flush: Callable[[], None]) -> None:
        self._world = world
        self._laziness = laziness
        self._flush = flush
        self._is_everyones = False
        """Whether the latest collective took all ranks."""
        self._rehearsal = _Rehearsal()

    def _xla_all_reduce(
        self, kind: str, value: Tensor, scale: float, groups: Groups, *_: object
    ) -> Tensor:
        return self._placed(self._reduced("all_reduce", kind, [value], scale, groups)[0])

    def _xla_all_reduce_inplace(
        self, kind: str, values: list[Tensor], scale: float, groups: Groups, *_: object
    ) -> None:
        if not values:
            raise ValueError(
                "all_reduce of an empty list would crash on a TPU. In xm.optimizer_step, it means "
                "that the optimizer has no gradients: create it in the cell, for the cell's model."
            )
        reduced = self._reduced("all_reduce", kind, values, scale, groups)
        _assign(values, self._all_placed(reduced))

    def _xla_all_gather(
        self, value: Tensor, dim: int, count: int, groups: Groups, *_: object
    ) -> Any:
        return self._xla_all_gather_coalesced([value], None, dim, count, groups)[0]

    def _xla_all_gather_out(self, output: Tensor, value: Tensor, *args: Any) -> Any:
        return self._xla_all_gather_coalesced_out([output], [value], *args)

    def _xla_all_gather_coalesced(
        self, values: list[Tensor], token: Any, dim: int, count: int, groups: Groups, *_: object
    ) -> list[Any]:
        call = Call("all_gather", self._members(groups, count), f"dim={dim}")
        gathered = self._gathered(call, values)
        return [*(self._placed(torch.cat(same, dim)) for same in gathered), token]

    def _xla_all_gather_coalesced_out(self, outputs: list[Tensor], *args: Any) -> Any:
        *results, token = self._xla_all_gather_coalesced(*args)
        _assign(outputs, results)
        return token

    def _xla_reduce_scatter(self, kind: str, value: Tensor, *args: Any) -> list[Any]:
        return self._xla_reduce_scatter_coalesced(kind, [value], *args)

    def _xla_reduce_scatter_out(self, kind: str, output: Tensor, value: Tensor, *args: Any) -> Any:
        return self._xla_reduce_scatter_coalesced_out(kind, [output], [value], *args)

    def _xla_reduce_scatter_coalesced(
        self,
        kind: str,
        values: list[Tensor],
        token: Any,
        scale: float,
        dim: int,
        count: int,
        groups: Groups,
        *_: object,
    ) -> list[Any]:
        index = self._members(groups, count).index(self._world.rank)
        reduced = self._reduced(f"reduce_scatter[dim={dim}]", kind, values, scale, groups)
        return [*(self._placed(_shard(part, dim, count, index)) for part in reduced), token]

    def _xla_reduce_scatter_coalesced_out(
        self, kind: str, outputs: list[Tensor], *args: Any
    ) -> Any:
        *results, token = self._xla_reduce_scatter_coalesced(kind, *args)
        _assign(outputs, results)
        return token

    def _xla_all_to_all(
        self,
        value: Tensor,
        token: Any,
        split: int,
        concat: int,
        count: int,
        groups: Groups,
        *_: Any,
    ) -> tuple[Tensor, Any]:
        call = Call("all_to_all", self._members(groups, count), f"split={split}, concat={concat}")
        index = call.members.index(self._world.rank)
        parts = [_shard(part, split, count, index) for part in self._gathered(call, [value])[0]]
        return self._placed(torch.cat(parts, concat)), token

    def _xla_collective_permute(
        self, value: Tensor, token: Any, pairs: Groups
    ) -> tuple[Tensor, Any]:
        sources = {target: source for source, target in pairs}
        if not len(pairs) == len(sources) == len(set(sources.values())):
            raise ValueError(f"In pairs={pairs}, a rank is a source or a target twice.")
        members = tuple(sorted({*sources, *sources.values()}))
        self._check_ranks(members)
        result = torch.zeros_like(value)
        if self._world.rank in members:
            call = Call("collective_permute", members, f"pairs={sorted(map(list, pairs))}")
            (gathered,) = self._gathered(call, [value])
            if self._world.rank in sources:
                result = self._placed(gathered[members.index(sources[self._world.rank])])
        return result, token

    def _xla_send(self, value: Tensor, token: Any, channel: int) -> tuple[Tensor, Any]:
        self._world.send(channel, self._fetched([value])[0])
        return value.clone(), token

    def _xla_recv(self, output: Tensor, token: Any, channel: int) -> tuple[Tensor, Any]:
        _assign([output], [self._world.receive(channel, output).to(output.device)])
        return output, token

    def rendezvous(
        self, payload: bytes = b"", ordinals: list[int] | None = None, tag: str | None = None
    ) -> list[bytes]:
        if ordinals and len(ordinals) != self._world.size:
            raise ValueError("A rendezvous takes all ranks: leave `replicas` out.")
        if not isinstance(payload, bytes):
            raise TypeError(f"A rendezvous's payload is bytes, not {type(payload).__name__}.")
        self._flush()
        self._laziness.synced()
        xm._run_step_closures()
        return self._world.gather_bytes(Call("rendezvous", self._members(())), payload)

    def take_over_functional(self) -> None:
        """Replace the collectives that torch.compile turns torch.distributed's calls into."""

        def all_reduce(value: Tensor, kind: str, name: str) -> Tensor:
            groups = self._named(name)
            scale = 1 / len(groups[0]) if kind == "avg" else 1
            return self._xla_all_reduce(_kind(kind), value, scale, groups)

        def all_gather_into_tensor(value: Tensor, count: int, name: str) -> Any:
            return self._xla_all_gather(value, 0, count, self._named(name))

        def reduce_scatter_tensor(value: Tensor, kind: str, count: int, name: str) -> Any:
            scale = 1 / count if kind == "avg" else 1
            groups = self._named(name)
            return self._xla_reduce_scatter(_kind(kind), value, None, scale, 0, count, groups)[0]

        def all_to_all_single(value: Tensor, out: list[int], sent: list[int], name: str) -> Tensor:
            if len({*out, *sent}) > 1:
                raise NotImplementedError("XLA's all_to_all takes equal splits only.")
            groups = self._named(name)
            return self._xla_all_to_all(value, None, 0, 0, len(groups[0]), groups)[0]

        def broadcast(value: Tensor, source: int, name: str) -> Tensor:
            call = Call("broadcast", self._members(self._named(name)), f"src={source}")
            return self._placed(self._gathered(call, [value])[0][source])

        library = torch.library.Library("_c10d_functional", "IMPL")
        _libraries.append(library)
        functions: list[Callable[..., Any]] = [all_reduce, all_gather_into_tensor, broadcast]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of a kernel that is overridden.
            for function in (*functions, reduce_scatter_tensor, all_to_all_single):
                library.impl(function.__name__, function, "XLA", allow_override=True)

    def keep_out_of_graphs(self, editor: Editor) -> None:
        """Leave collectives outside the compiled parts, where their results would be frozen.

        torch.compile runs a graph twice to study it. Those rehearsals talk to no other rank.
        """

        def partition(original: Original, module: Any, /, *args: Any) -> Any:
            if _has_collective(module):
                _protect_copies(module)
            self._rehearsal.operations = []
            try:
                return original(module, *args)
            finally:
                self._rehearsal.operations = None

        def extract(original: Original, module: Any, /) -> Any:
            if _has_collective(module):  # A graph with dynamic shapes is compiled whole.
                raise NotImplementedError(
                    "On CPU, a collective can be compiled only with torch.compile(dynamic=False)."
                )
            return original(module)

        def fallbacks(original: Original) -> Any:
            met = self._rehearsal.operations or []
            operations = [*original(), *met]
            met.clear()
            return operations

        editor.wrap("partition_fx_graph_for_cpu_fallback", partition)
        editor.wrap("extract_internal", extract)
        editor.wrap("get_fallback_ops", fallbacks)

    def _reduced(
        self, operation: str, kind: str, values: list[Tensor], scale: float, groups: Groups
    ) -> list[Tensor]:
        call = Call(operation, self._members(groups), kind)
        if self._is_rehearsal(call) or not values:
            return [torch.zeros_like(value, device="cpu") for value in values]
        results = self._world.reduce(call, kind, self._fetched(values))
        if scale == 1:
            return results
        # XLA gives the scale the tensor's own type.
        return [part * torch.tensor(scale, device="cpu").to(part.dtype) for part in results]

    def _gathered(self, call: Call, values: list[Tensor]) -> list[list[Tensor]]:
        if self._is_rehearsal(call):
            return [[torch.zeros_like(part, device="cpu")] * len(call.members) for part in values]
        return self._world.gather(call, self._fetched(values))

    def _is_rehearsal(self, call: Call) -> bool:
        self._is_everyones = len(call.members) == self._world.size > 1
        if self._rehearsal.operations is None:
            return False
        self._rehearsal.operations.append(call.operation)
        return True

    def _fetched(self, values: list[Tensor]) -> list[Tensor]:
        if not all(value.device.type == "xla" for value in values):
            raise RuntimeError("Input tensor is not an XLA tensor: move it with .to(device) first.")
        self._flush()  # Else what the values depend on would be computed again at the next step.
        return self._laziness.fetch(values)

    def _placed(self, result: Tensor) -> Tensor:
        return self._all_placed([result])[0]

    def _all_placed(self, results: list[Tensor]) -> list[Tensor]:
        device = torch_xla.device()
        # A scalar goes up as an array, which keeps it from becoming a constant of the graph.
        placed = [move(part.reshape(part.shape or 1), device) for part in results]
        if self._is_everyones and self._rehearsal.operations is None:
            self._laziness.note_results(placed)
        pairs = zip(placed, results, strict=True)
        return [part if result.dim() else part.view(()) for part, result in pairs]

    def _members(self, groups: Groups, count: int | None = None) -> tuple[int, ...]:
        """Find this rank's group. With no groups given, it is the whole world."""
        ours = [group for group in groups or [range(self._world.size)] if self._world.rank in group]
        if len(ours) != 1:
            raise ValueError(f"Rank {self._world.rank} must be in exactly one of groups={groups}.")
        members = tuple(ours[0])
        self._check_ranks(members)
        if count not in (None, len(members)):
            raise ValueError(f"The count of shards is {count}, but {len(members)} ranks take part.")
        return members

    def _check_ranks(self, ranks: Sequence[int]) -> None:
        if not all(0 <= rank < self._world.size for rank in ranks):
            raise ValueError(f"Not all of {list(ranks)} are among the {self._world.size} ranks.")

    def _named(self, name: str) -> Groups:
        if not name:
            return [range(self._world.size)]
        groups = torch.distributed.distributed_c10d._world.pg_names
        group = next(group for group, known in groups.items() if known == name)
        return [torch.distributed.get_process_group_ranks(group)]


def _has_collective(module: Any) -> bool:
    names = [str(node.target) for node in module.graph.nodes]
    return any(name.startswith("_c10d_functional") and "wait_tensor" not in name for name in names)


def _protect_copies(module: Any) -> None:
    """Clone what aten.copy writes to on XLA, which else confuses the inputs of a split graph."""
    graph = module.graph
    aten = torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten.copy.default):
        with graph.inserting_before(node):
            node.update_arg(0, graph.call_function(aten.clone.default, node.args[:1]))
    module.recompile()


def _kind(name: str) -> str:
    return "sum" if name == "avg" else _KINDS.get(name, name)


def _shard(tensor: Tensor, dim: int, count: int, index: int) -> Tensor:
    if dim < 0:
        raise ValueError(f"XLA takes no negative dimension here. Write {tensor.dim() + dim}.")
    if tensor.size(dim) % count:
        raise ValueError(f"Dimension {dim} of {list(tensor.shape)} does not split into {count}.")
    return tensor.chunk(count, dim)[index].contiguous()


def _assign(targets: list[Tensor], results: list[Tensor]) -> None:
    for target, result in zip(targets, results, strict=True):
        if target.shape == result.shape:
            target.data.copy_(result)  # Unseen by autograd, as the native call is.
        else:
            target.data = result
