"""The one mechanism behind every rewrite: a graph is copied layer by layer, and rules look back at the copy so far."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from armlet.building.folding import Folder
from armlet.graph import Graph, Layer, Tensor
from armlet.graph.descriptor import Op
from armlet.graph.tensor import TensorInfo
from armlet.options import Limits
from armlet.passes.hints import Permutation, exact_tensors, wanted_layouts
from armlet.passes.journal import Journal

_MAX_NESTING = 8
"""Rules also apply to what rules build, but only this deep, which bounds the work that one layer can cause."""
_SMALL_CONSTANT = 16
"""Constants of up to this many elements are told apart by value, and larger ones by identity."""

Rewrite = Callable[["Rewriter", Layer], Tensor | None]


class Rule(NamedTuple):
    kinds: frozenset[str]
    rewrite: Rewrite


def rule(kinds: str) -> Callable[[Rewrite], Rule]:
    """A rewrite of the layers with these descriptor names or elementwise functions.

    It is shown a layer that is about to be added, and gives a tensor to use instead of its output, or None to decline.
    After a near miss, it declines with `net.decline(reason)`.
    It never changes a layer: those that it looked through vanish if nothing else reads them.
    """
    return lambda rewrite: Rule(frozenset(kinds.split()), rewrite)


class Rewriter(Folder):
    """One sweep of rules over a graph. Layers that compute the same thing become one."""

    def __init__(self, rules: Sequence[Rule], limits: Limits, journal: Journal) -> None:
        super().__init__(replace(limits, layers=sys.maxsize))  # most layers that rules add replace others
        self._rules = rules
        self._journal = journal
        self._reason = ""
        self._rules_by_kind: dict[str, list[Rewrite]] = {}
        self._producers: dict[Tensor, Layer] = {}
        self._readers: Counter[Tensor] = Counter()
        """Reads by layers of the copy that are still needed, and by layers of the source that are yet to come."""
        self._computed: dict[Hashable, Layer] = {}
        self.part_starts: dict[Layer, list[int]] = {}
        """Where the parts of each concatenation start: one of many parts may be sliced as many times."""
        self._substitutes: dict[Tensor, Tensor] = {}
        self._nesting = 0
        self._wanted: Permutation | None = None
        self.exact = False
        """Whether the last bit of the current layer's result may matter, as it does before `floor`."""

    def sweep(self, graph: Graph) -> Graph:
        results = [*graph.outputs.values(), *(state.updated for state in graph.states.values())]
        reads = Counter([*results, *(x for layer in graph.layers for x in layer.inputs)])
        produced = graph.producers()
        self._readers.update({x: count for x, count in reads.items() if x not in produced})
        wanted, exact = wanted_layouts(graph), exact_tensors(graph)
        copies: dict[Tensor, Tensor] = {}
        for layer in graph.layers:
            self._wanted, self.exact = wanted.get(layer.outputs[0]), layer.outputs[0] in exact
            inputs = tuple([copies.get(x, x) for x in layer.inputs])
            if all(x.value is not None for x in inputs):  # a rule has found a constant, and the tracer folds on from it
                like = [x.info for x in layer.outputs if layer.op.retypes]
                outputs = self.layer_outputs(layer.op, *inputs, name=layer.name, like=like)
            else:
                outputs = self._place(Layer(layer.op, inputs, layer.outputs, layer.name))
            for source, copy in zip(layer.outputs, outputs, strict=True):
                copies[source] = copy
                self._count([copy], reads[source])
            self._count(inputs, -1)
        if self._substitutes:
            copies = {source: self._substitutes.get(copy, copy) for source, copy in copies.items()}
            self.layers = _substituted(self.layers, self._substitutes)
        named = {name: copies.get(x, x) for name, x in graph.outputs.items()}
        states = {name: replace(s, updated=copies.get(s.updated, s.updated)) for name, s in graph.states.items()}
        return Graph(graph.inputs, named, self.layers, states, graph.metadata).pruned()

    @property
    def wanted_order(self) -> Permutation | None:
        """The transposition that later layers will apply to the result of the layer that a rule is shown, if known."""
        return self._wanted if self._nesting == 1 else None

    def decline(self, reason: str) -> Tensor | None:
        """What a rule returns when it has found its pattern and still may not apply."""
        self._reason = reason
        return None

    def producer(self, x: Tensor, kinds: str = "") -> Layer | None:
        """The layer that computes x, provided that it is of one of `kinds`, as `rule` spells them."""
        layer = self._producers.get(x)
        return layer if layer and (not kinds or _is_one_of(layer.op, kinds.split())) else None

    def readers(self, x: Tensor) -> int:
        return self._readers[x]

    def is_private(self, x: Tensor) -> bool:
        """Whether x has one reader, so that replacing that reader makes x unnecessary."""
        return self._readers[x] <= 1

    def share(self, x: Tensor) -> None:
        """Note that x has gained a reader, for the rules that see the reader before it is counted."""
        self._count([x], 1)

    def substitute(self, old: Tensor, new: Tensor) -> None:
        """Have all readers of `old`, earlier ones included, read `new`, which must not depend on any of them."""
        self._substitutes[old] = new

    def depend_on(self, tensors: Iterable[Tensor], source: Tensor) -> bool:
        """Whether any of the tensors is computed from `source`, once the substitutes are in place."""
        pending, seen = list(tensors), set()
        while pending and source not in seen:
            if (x := pending.pop()) not in seen:
                seen.add(x)
                layer = self._producers.get(self._substitutes.get(x, x))
                pending += layer.inputs if layer else ()
        return source in seen

    def private_producer(self, x: Tensor, kinds: str = "") -> Layer | None:
        return self.producer(x, kinds) if self.is_private(x) else None

    def redo(self, layer: Layer, *inputs: Tensor, op: Op | None = None, like: TensorInfo | None = None) -> Tensor:
        """A layer again, under its own name, with other inputs and perhaps other parameters or another output type."""
        op = op or layer.op
        return self.layer(op, *inputs, name=layer.name, like=(like or layer.outputs[0].info) if op.retypes else None)

    def _append(self, op: Op, inputs: tuple[Tensor, ...], name: str | None, like: Sequence[TensorInfo]) -> list[Tensor]:
        outputs = super()._append(op, inputs, name, like)
        is_new = outputs[0].value is None and outputs[0] not in inputs and outputs[0] not in self._producers
        return self._place(self.layers.pop()) if is_new else outputs

    def _place(self, layer: Layer) -> list[Tensor]:
        if (replacement := self._rewritten(layer)) is not None:
            return [replacement]
        key = _computation(layer)
        if key not in self._computed:
            self._computed[key] = layer
            self._producers.update(dict.fromkeys(layer.outputs, layer))
            self.layers.append(layer)
        return list(self._computed[key].outputs)

    def _rewritten(self, layer: Layer) -> Tensor | None:
        op = layer.op
        if op.kind not in self._rules_by_kind:
            self._rules_by_kind[op.kind] = [rewrite for kinds, rewrite in self._rules if _is_one_of(op, kinds)]
        rewrites = self._rules_by_kind[op.kind]
        if not rewrites or self._nesting >= _MAX_NESTING or not all(map(_is_ordinary, layer.inputs + layer.outputs)):
            return None
        if self._journal.is_full:
            return None
        outer, self.name = self.name, layer.name
        self._nesting += 1
        for rewrite in rewrites:
            self._reason = ""
            if replacement := rewrite(self, layer):
                if self._nesting == 1:  # what a rule sets off is part of its own rewrite
                    self._journal.accepted(rewrite.__name__, layer.name)
                break
            if self._reason:
                self._journal.declined(rewrite.__name__, layer.name, self._reason)
        self._nesting, self._reason = self._nesting - 1, ""
        self.name = outer
        assert replacement is None or replacement.info == layer.outputs[0].info
        return replacement

    def _count(self, tensors: Iterable[Tensor], change: int) -> None:
        """Add or remove readers. A tensor that gains its first, or loses its last, passes that on to its sources."""
        pending = [(x, change) for x in tensors]
        while pending:
            x, change = pending.pop()
            before = self._readers[x]
            self._readers[x] = before + change
            if bool(before) != bool(before + change) and (layer := self._producers.get(x)):
                pending += [(source, -1 if before else 1) for source in layer.inputs]


def _substituted(layers: Iterable[Layer], substitutes: dict[Tensor, Tensor]) -> list[Layer]:
    """The layers with other inputs. One that now reads a later layer's output waits for it."""
    layers = [replace(layer, inputs=tuple(substitutes.get(x, x) for x in layer.inputs)) for layer in layers]
    missing, ordered = {x for layer in layers for x in layer.outputs}, []
    waiting: dict[Tensor, list[Layer]] = {}
    for first in layers:
        ready = [first]
        for layer in ready:
            if absent := next((x for x in layer.inputs if x in missing), None):
                waiting.setdefault(absent, []).append(layer)
            else:
                ordered.append(layer)
                missing.difference_update(layer.outputs)
                ready += [reader for x in layer.outputs for reader in waiting.pop(x, ())]
    return ordered


def _is_one_of(op: Op, kinds: Iterable[str]) -> bool:
    return op.kind in kinds or type(op).__name__ in kinds


def _is_ordinary(x: Tensor) -> bool:
    """Rules need not think of empty tensors, nor of scales along an axis of anything but a constant."""
    return 0 not in x.shape and (x.value is not None or not x.quantization or x.quantization.axis is None)


def _computation(layer: Layer) -> Hashable:
    """What two layers share if they give the same results."""
    operands = [
        (x.info, x.value.tobytes()) if x.value is not None and x.value.size <= _SMALL_CONSTANT else x
        for x in layer.inputs
    ]
    key = (layer.op, layer.outputs[0].dtype, layer.outputs[0].quantization, *operands)
    try:
        hash(key)
    except TypeError:  # the descriptor holds a list or an array
        return layer
    return key if layer.op.repeatable else layer
