"""Tells whether the ranks share the data among them, where their batches cannot show it.

Ranks that shuffle or augment with different seeds get different batches, although each reads the
whole data set. And ranks with the same batches may each take a part, as in `x[rank::2]`. So we look
at the data set's stored parts and at the loop's source. We run neither, and in doubt say nothing.
"""

import ast
import itertools
import linecache
import pathlib
import re
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins
from xla_magic.checks import samples
from xla_magic.protocol.profiles import Line
from xla_magic.state.code import facts
from xla_magic.state.edits import kinds
from xla_magic.worker import gathering
from xla_magic.worker.inspection import containers

_RANK = re.compile("rank|ordinal|process_index", re.IGNORECASE)
_MOST_PARTS = 3000
_MOST_ROWS = 16
_UNSURE = object()


def digest(loader: Any) -> str:
    """Give a digest that is equal on ranks that read the same samples. It is empty if unsure."""
    sources = [_indices_read(loader), loader.dataset, loader.collate_fn]
    parts = list(itertools.islice(_parts(sources, 12), _MOST_PARTS))
    if len(parts) == _MOST_PARTS or any(part is _UNSURE for part in parts):
        return ""
    return samples.digest(parts)


def _indices_read(loader: Any) -> object:
    """Say which samples a pass reads, in any order. Call it after the first batch."""
    from torch.utils import data

    sampler = loader.sampler if loader.batch_sampler is None else None
    if type(loader.batch_sampler) is data.BatchSampler:
        sampler = loader.batch_sampler.sampler
    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    if type(sampler) is data.RandomSampler and sampler._num_samples is None:
        return "all"
    first_indices = gathering.indices_so_far(loader)
    return str(first_indices) if first_indices else _UNSURE


def _parts(value: Any, depth: int) -> Iterator[Any]:
    kind = type(value)
    if kind in kinds.ATOMS or issubclass(kind, pathlib.PurePath):
        yield value
    elif value is _UNSURE or (containers.is_tensor(value) and not value.is_cpu):
        yield _UNSURE
    elif containers.is_data(value):
        yield value[:_MOST_ROWS] if value.ndim else value
    elif containers.is_table(value):
        yield from samples.leaves(value.head(_MOST_ROWS))
    elif depth and not issubclass(kind, type | ModuleType):
        yield kind.__name__
        for part in _within(value):
            yield from _parts(part, depth - 1)


def _within(value: Any) -> list[Any]:
    """Give what a container or an object holds, and the globals that the user's code reads."""
    kind = type(value)
    if kind is FunctionType:
        names = value.__code__.co_names if origins.is_users_definition(value) else ()
        if any(map(_RANK.search, names)):
            return [_UNSURE]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return [*closure, *map(value.__globals__.get, names)]
    if issubclass(kind, dict | list | tuple):
        return [part for _, part in containers.entries(value, _MOST_ROWS)]
    if not kind.__dictoffset__:
        return [_UNSURE] if hasattr(kind, "__getitem__") else []
    attributes = object.__getattribute__(value, "__dict__")
    if "_fingerprint" in attributes:  # A data set of Hugging Face's has a digest of its own.
        return [attributes["_fingerprint"]]
    return [*attributes.values(), getattr(kind, "__getitem__", None)]


def cuts_by_rank(line: Line, namespace: Mapping[str, Any]) -> bool:
    """Say whether the loop at this line may take a part of its batches that goes by the rank."""
    path, number = line
    nodes = list(ast.walk(facts.parsed("".join(linecache.getlines(path)))))
    derived: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Assign) and _RANK.search(ast.unparse(node.value)):
            derived.update(re.findall(r"\w+", ast.unparse(node.targets[0])))
    loops = [node for node in nodes if isinstance(node, ast.For) and node.lineno == number]
    if loops:
        nodes = list(ast.walk(loops[0]))
    for node in nodes:
        chooser = _chooser(node, namespace)
        if _RANK.search(chooser) or derived & set(re.findall(r"\w+", chooser)):
            return True
    return False


def _chooser(node: ast.AST, namespace: Mapping[str, Any]) -> str:
    """Give the text by which this node may choose a part of a batch."""
    match node:
        case ast.Subscript(slice=ast.Slice(lower=ast.Name(), step=ast.expr())):
            return "rank"  # A spawned function may have another name for it.
        case ast.Subscript(slice=index, ctx=ast.Load()):
            return ast.unparse(index)
        case ast.Compare(ast.BinOp(op=ast.Mod())) | ast.Call(ast.Attribute(attr="narrow")):
            return ast.unparse(node)
        case ast.Call(ast.Name(name)) if type(namespace.get(name)) is FunctionType:
            code = namespace[name].__code__
            return " ".join(filter(_RANK.search, code.co_names + code.co_varnames))
    return ""
