"""Gives XLA:CPU the collectives that it lacks, so that N processes are a world of N.

The replacements sit under xla_model, at the native bindings and at the functional collectives, so
torch_xla's own argument handling, autograd, DDP and FSDP run as they do on a TPU. Each takes the
same three steps: it gathers the members' tensors on the host, computes its result from them, and
places that on the device.

A method named `_xla_...` takes the arguments of the native binding of that name. Most of those end
with the count of shards and the groups, which are passed on as `who`. Tokens are only handed back.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
from torch import Tensor
from torch.utils._pytree import tree_leaves

from xla_magic.backends.torch_xla import gloo_world, laziness
from xla_magic.backends.torch_xla.gloo_world import Call
from xla_magic.integrations.integration import RankServices
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.profiles import Kind
from xla_magic.watching import move

Groups = Sequence[Sequence[int]]
Tensors = Tensor | list[Tensor]
_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}
_KINDS = {"avg": "sum", "product": "mul", "band": "and", "bor": "or"}
"""What XLA calls the reductions of the functional collectives."""


class _Rehearsal(threading.local):
    operations: list[str] | None = None
    """The collectives met so far, while torch.compile runs a graph only to study it."""


class CpuCollectives:
    """Making one installs it for the rank. On CPU, a process has only one."""

    def __init__(self, rank: RankServices, patcher: Patcher) -> None:
        self._rank = rank
        self._number = rank.plan.rank or 0
        self._size = rank.plan.world_size
        self._rehearsal = _Rehearsal()
        patcher.apply(catalog.XLA_CPU_WORLD, self._describe_world)
        patcher.apply(catalog.XLA_CPU_COLLECTIVES, self._replace_bindings)
        patcher.replace(catalog.XLA_CPU_RENDEZVOUS, self._rendezvous)
        patcher.apply(catalog.XLA_CPU_COMPILE, self._keep_out_of_graphs)
        patcher.apply(catalog.XLA_CPU_FUNCTIONAL, self._take_over_functional)

    def _describe_world(self, editor: Editor) -> None:
        editor.replace("_WORLD_SIZE", self._size)
        editor.replace("_ORDINAL", self._number)
        editor.replace("process_index", lambda: self._number)
        for name in ("global_device_count", "global_runtime_device_count", "process_count"):
            editor.replace(name, lambda: self._size)

    def _replace_bindings(self, editor: Editor) -> None:
        for path in catalog.XLA_CPU_COLLECTIVES.targets:
            method = getattr(self, path.removeprefix("_XLAC."))
            editor.replace(path, torch.compiler.disable(method))  # Nor is native code traced.

    def _xla_all_reduce(self, *args: Any) -> Any:
        return self._all_reduce(*args)[0]

    def _xla_all_reduce_inplace(self, kind: str, values: list[Tensor], *args: Any) -> None:
        if not values:
            raise ValueError(
                "all_reduce of an empty list would crash on a TPU. In xm.optimizer_step, it means "
                "that the optimizer has no gradients: create it in the cell, for the cell's model."
            )
        _assign(values, self._all_reduce(kind, values, *args))

    def _all_reduce(self, kind: str, values: Tensors, scale: float, groups: Groups, *_: Any) -> Any:
        call = Call("all_reduce", self._members(None, groups), kind)
        return self._run(call, values, _reducer(kind, scale))

    def _xla_all_gather(self, value: Tensor, *args: Any) -> Any:
        return self._xla_all_gather_coalesced(value, None, *args)[0]

    def _xla_all_gather_coalesced(self, values: Any, token: Any, dim: int, *who: Any) -> list[Any]:
        call = Call("all_gather", self._members(*who), f"dim={dim}")
        return [*self._run(call, values, functools.partial(torch.cat, dim=dim)), token]

    def _xla_all_gather_out(self, outputs: Tensors, *args: Any) -> Any:
        *results, token = self._xla_all_gather_coalesced(*args)
        _assign(outputs, results)
        return token

    def _xla_reduce_scatter(
        self, kind: str, values: Tensors, token: Any, scale: float, dim: int, *who: Any
    ) -> list[Any]:
        call = Call(f"reduce_scatter[dim={dim}]", self._members(*who), kind)
        reduce = _reducer(kind, scale)
        return [*self._run(call, values, lambda same: self._shard(reduce(same), dim, call)), token]

    def _xla_reduce_scatter_out(self, kind: str, outputs: Tensors, *args: Any) -> Any:
        *results, token = self._xla_reduce_scatter(kind, *args)
        _assign(outputs, results)
        return token

    _xla_all_gather_coalesced_out = _xla_all_gather_out
    _xla_reduce_scatter_coalesced = _xla_reduce_scatter
    _xla_reduce_scatter_coalesced_out = _xla_reduce_scatter_out

    def _xla_all_to_all(self, value: Tensor, token: Any, split: int, concat: int, *who: Any) -> Any:
        def join_shards(same: Sequence[Tensor]) -> Tensor:
            return torch.cat([self._shard(part, split, call) for part in same], concat)

        call = Call("all_to_all", self._members(*who), f"split={split}, concat={concat}")
        return self._run(call, value, join_shards)[0], token

    def _xla_collective_permute(self, value: Tensor, token: Any, pairs: Groups) -> Any:
        def receive(same: Sequence[Tensor]) -> Tensor:
            if self._number not in sources:
                return torch.zeros_like(same[0])
            return same[members.index(sources[self._number])]

        sources = {target: source for source, target in pairs}
        if not len(pairs) == len(sources) == len(set(sources.values())):
            raise ValueError(f"In pairs={pairs}, a rank is a source or a target twice.")
        members = sorted({*sources, *sources.values()})
        self._check_ranks(members)
        if self._number not in members:
            return torch.zeros_like(value), token
        call = Call("collective_permute", members, f"pairs={sorted(map(list, pairs))}")
        return self._run(call, value, receive)[0], token

    def _xla_send(self, value: Tensor, token: Any, channel: int) -> tuple[Tensor, Any]:
        gloo_world.send(self._rank, channel, self._fetch([value])[0])
        return value.clone(), token

    def _xla_recv(self, output: Tensor, token: Any, channel: int) -> tuple[Tensor, Any]:
        _assign(output, [gloo_world.receive(self._rank, channel, output).to(output.device)])
        return output, token

    def _rendezvous(
        self, payload: bytes = b"", ordinals: list[int] | None = None, tag: str | None = None
    ) -> list[bytes]:
        if ordinals and len(ordinals) != self._size:
            raise ValueError("A rendezvous takes all ranks: leave `replicas` out.")
        if not isinstance(payload, bytes):
            raise TypeError(f"A rendezvous's payload is bytes, not {type(payload).__name__}.")
        self._rank.runtime.flush(is_users=True)
        xm._run_step_closures()
        call = Call("rendezvous", range(self._size))
        with self._rank.collective(call.members, call.operation):
            rows = gloo_world.exchange(self._rank, call, payload, [])
        return [row.numpy().tobytes() for row in rows]

    def _take_over_functional(self, _: Editor) -> None:
        """Replace the collectives that torch.compile turns torch.distributed's calls into."""

        def all_reduce(value: Tensor, kind: str, name: str) -> Any:
            groups = self._named(name)
            scale = 1 / len(groups[0]) if kind == "avg" else 1
            return self._xla_all_reduce(_KINDS.get(kind, kind), value, scale, groups)

        def all_gather_into_tensor(value: Tensor, count: int, name: str) -> Any:
            return self._xla_all_gather(value, 0, count, self._named(name))

        def reduce_scatter_tensor(value: Tensor, kind: str, count: int, name: str) -> Any:
            scale = 1 / count if kind == "avg" else 1
            who = count, self._named(name)
            return self._xla_reduce_scatter(_KINDS.get(kind, kind), value, None, scale, 0, *who)[0]

        def all_to_all_single(value: Tensor, out: list[int], sent: list[int], name: str) -> Any:
            if len({*out, *sent}) > 1:
                raise NotImplementedError("XLA's all_to_all takes equal splits only.")
            return self._xla_all_to_all(value, None, 0, 0, None, self._named(name))[0]

        def broadcast(value: Tensor, source: int, name: str) -> Tensor:
            call = Call("broadcast", self._members(None, self._named(name)), f"src={source}")
            return self._run(call, value, lambda same: same[source])[0]

        # The kernels stay for as long as the library is held.
        self._library = torch.library.Library("_c10d_functional", "IMPL")
        functions: list[Callable[..., Any]] = [all_reduce, all_gather_into_tensor, broadcast]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of a kernel that is overridden.
            for function in (*functions, reduce_scatter_tensor, all_to_all_single):
                self._library.impl(function.__name__, function, "XLA", allow_override=True)

    def _keep_out_of_graphs(self, editor: Editor) -> None:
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

    def _run(self, call: Call, inputs: Tensors, combine: Callable[..., Any]) -> list[Tensor]:
        """Run a collective. For each value, `combine` makes the result from all the members'."""
        values = tree_leaves(inputs)
        rehearsed = self._rehearsal.operations
        if rehearsed is None and values:
            gathered = gloo_world.gather(self._rank, call, self._fetch(values))
        else:
            gathered = []
            for value in values:
                gathered.append([torch.zeros_like(value, device="cpu")] * len(call.members))
        results = list(map(combine, gathered))
        # A scalar goes up as an array, which keeps it from becoming a constant of the graph.
        placed = [move(part.reshape(part.shape or 1), torch_xla.device()) for part in results]
        if rehearsed is not None:
            rehearsed.append(call.operation)
        elif len(call.members) == self._size > 1:
            laziness.of(self._rank).note_waiting(placed)
        pairs = zip(placed, results, strict=True)
        return [part if result.dim() else part.view(()) for part, result in pairs]

    def _fetch(self, values: list[Tensor]) -> list[Tensor]:
        """Read a collective's inputs, as one wait that is not among the cell's own reads."""
        if not all(value.device.type == "xla" for value in values):
            raise RuntimeError("Input tensor is not an XLA tensor: move it with .to(device) first.")
        self._rank.runtime.flush()  # Else the next step would compute again what they depend on.
        on_host = self._rank.timed(
            Kind.DEVICE, lambda: [move(value.detach(), "cpu") for value in values], values
        )
        self._rank.hooks.call_in_cell("device_read")
        return on_host

    def _members(self, count: int | None, groups: Groups, *_: object) -> Sequence[int]:
        """Find this rank's group. With no groups given, it is the whole world."""
        ours = [group for group in groups or [range(self._size)] if self._number in group]
        if len(ours) != 1:
            raise ValueError(f"Rank {self._number} must be in exactly one of groups={groups}.")
        members = tuple(ours[0])
        self._check_ranks(members)
        if count not in (None, len(members)):
            raise ValueError(f"The count of shards is {count}, but {len(members)} ranks take part.")
        return members

    def _check_ranks(self, ranks: Sequence[int]) -> None:
        if not all(0 <= rank < self._size for rank in ranks):
            raise ValueError(f"Not all of {list(ranks)} are among the {self._size} ranks.")

    def _named(self, name: str) -> Groups:
        if not name:
            return [range(self._size)]
        groups = dist.distributed_c10d._world.pg_names
        group = next(group for group, known in groups.items() if known == name)
        return [dist.get_process_group_ranks(group)]

    def _shard(self, tensor: Tensor, dim: int, call: Call) -> Tensor:
        """Split a tensor among the members, and give this rank's part."""
        count = len(call.members)
        if dim < 0:
            raise ValueError(f"XLA takes no negative dimension here. Write {tensor.dim() + dim}.")
        if tensor.size(dim) % count:
            shape = list(tensor.shape)
            raise ValueError(f"Dimension {dim} of {shape} does not split into {count}.")
        return tensor.chunk(count, dim)[call.members.index(self._number)].contiguous()


def _reducer(kind: str, scale: float) -> Callable[[Sequence[Tensor]], Tensor]:
    def reduce(same: Sequence[Tensor]) -> Tensor:
        total = functools.reduce(_REDUCTIONS[kind], same)
        if scale != 1:  # XLA gives the scale the tensor's own type.
            total = total * torch.tensor(scale, device="cpu").to(total.dtype)
        return total

    if kind not in _REDUCTIONS:
        raise ValueError(f"The reduce type is one of {', '.join(_REDUCTIONS)}, not {kind!r}.")
    return reduce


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


def _assign(targets: Tensors, results: list[Tensor]) -> None:
    for target, result in zip(tree_leaves(targets), results, strict=True):
        if target.shape == result.shape:
            target.data.copy_(result)  # Unseen by autograd, as the native call is.
        else:
            target.data = result
