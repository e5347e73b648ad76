"""Which of the notebook's objects are followed into the ranks, and back."""

from __future__ import annotations

from collections.abc import Callable, Collection
from types import FunctionType, ModuleType

from xla_magic.serialization.graph import parts
from xla_magic.serialization.graph.merging import MOST_SEARCHED
from xla_magic.serialization.graph.parts import Step
from xla_magic.serialization.graph.tracking import Graph
from xla_magic.serialization.modules.sending import ModuleSender
from xla_magic.serialization.pack_request import PackedVariables, PackRequest
from xla_magic.serialization.payload import Adoption, Payload


def note(
    request: PackRequest,
    packed: PackedVariables,
    sender: ModuleSender,
    pickled: Callable[[], Collection[int]],
) -> Payload:
    """Set `packed.originals`, and give what ranks need to name the counterparts of those."""
    modules = sender.modules()
    outs = [request.namespace[name] for name in request.outs if name in request.namespace]
    shared = [
        (module, name, own)
        for module in (modules if request.outs else ())
        for name, own in parts.read(module).attributes.items()
        if not issubclass(type(own), type | FunctionType | ModuleType)
    ]
    outs = [own for own in outs if not issubclass(type(own), ModuleType)]
    outs += [own for *_, own in shared]
    if request.draft:
        sent = {name: request.namespace[name] for name in packed.sizes}
        others = [*packed.definitions.values(), *request.payload.args]
        payload = request.draft.finish(sent, modules, sender.fates(), others, pickled())
        packed.originals = Graph(nodes=request.draft.graph.reachable(outs))
        return payload
    packed.originals = graph = Graph(reads_data=False)
    if not outs:
        return Payload()
    graph.add((own for own in outs if id(own) in pickled()), MOST_SEARCHED)
    objects = {key: node.value for key, node in graph.nodes.items() if key in pickled()}
    adoptions = []
    for module, name, own in shared:  # What a rank has from its own import of the module.
        if id(own) not in objects and graph.add([own], 1):
            adoptions += [
                Adoption(id(module), None, Step("module", module.__name__), "module"),
                Adoption(id(own), id(module), Step("attribute", name), type(own).__name__),
            ]
    return Payload(objects=objects, adoptions=adoptions)
