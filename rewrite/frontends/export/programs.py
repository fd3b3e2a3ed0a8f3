"""Rewrite an exported program, leaving the caller's as it is."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    TensorArgument,
)
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from rewrite.compat.fakes import storage_of
from rewrite.compat.functional import is_functional
from rewrite.compat.graphs import copy_graph
from rewrite.compat.tracers.export import copy_guards
from rewrite.compiler.terms import Rule
from rewrite.engine.driver import Observer, rewrite_graph
from rewrite.engine.gate import Gate
from rewrite.engine.graph.facts import Context, is_literal
from rewrite.engine.report import Report
from rewrite.frontends.export import freezing, unwrapping
from rewrite.frontends.flex import inline_flex_attention
from rewrite.frontends.subgraphs import computes_tangents

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_LAST = (InputKind.CONSTANT_TENSOR, InputKind.CUSTOM_OBJ, InputKind.USER_INPUT)
_USER_OUTPUTS = (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT)


class ExportError(RuntimeError):
    """`torch.export` cannot trace a model. PyTorch's own error is the `__cause__`."""


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The leaves of the example arguments, with fake tensors."""
    nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    return [
        spec.arg.value if isinstance(spec.arg, ConstantArgument) else node.meta.get("val")
        for node, spec in zip(nodes, specs, strict=True)
        if spec.kind is InputKind.USER_INPUT
    ]


def stored_tensors(program: ExportedProgram) -> dict[str, Tensor]:
    held = {**program.constants, **program.state_dict}
    return {name: value for name, value in held.items() if isinstance(value, Tensor)}


def rewrite_program(
    program: ExportedProgram,
    rules: Sequence[Rule],
    freeze: bool,
    observer: Observer | None = None,
    read: set[str] | None = None,
    gate: Gate | None = None,
    has_gradients: bool = True,
) -> tuple[ExportedProgram, Report]:
    """`read`, if given, gets the names of the stored tensors whose values the result depends on."""
    module, inputs = editable(program)
    signature = program.graph_signature
    tensors = {**program.constants, **program.state_dict}
    stored = {
        node: tensors[str(spec.target)] for node, spec in inputs.items() if spec.kind in _STORED
    }
    # A functional program writes by returning the new value.
    outputs = [spec for spec in signature.output_specs if spec.kind not in _USER_OUTPUTS]
    updated = {storage_of(tensors[spec.target]) for spec in outputs if spec.target in tensors}
    literals = {n: t for n, t in stored.items() if is_literal(n)}
    written = frozenset(n for n, t in stored.items() if storage_of(t) in updated)
    opened: set[Node] = set()
    if freeze:
        freezing.inline_gradless_regions(module, stored)
        opened = unwrapping.take_inner_tensors(module, stored)
        unwrapping.functionalize_unpacking(
            module, {n: t for n, t in stored.items() if n not in written}
        )
    rules = () if computes_tangents(module) else rules
    if rules:
        unwrapping.inline_quantizers(module, rules)
        inline_flex_attention(module, rules, program.range_constraints)
    context = Context(
        freeze,
        stored,
        literals,
        written,
        program.range_constraints,
        autocast=True,
        is_functional=is_functional(program),
        gate=gate,
    )
    report = rewrite_graph(module, rules, context, observer)
    if read is not None:
        read.update(str(inputs[node].target) for node in {*context.read, *opened} & inputs.keys())

    state, constants = dict(program.state_dict), dict(program.constants)
    if freeze or not has_gradients:
        positions = [at for at, s in enumerate(signature.output_specs) if s.kind in _USER_OUTPUTS]
        # A result that is also an input's new value stands for that input, and must stay one node.
        returned: Any = module.graph.output_node().args[0]
        updates = [value for at, value in enumerate(returned) if at not in positions]
        freezing.refuse_gradients(module, [at for at in positions if returned[at] not in updates])
    if freeze:
        state |= {
            n: freezing.detached(t, True) for n, t in state.items() if isinstance(t, Parameter)
        }
        for node in [node for node in stored if node in inputs]:
            if not node.users and node not in written:
                name = str(inputs.pop(node).target)
                (state if name in state else constants).pop(name)
                module.graph.erase_node(node)
    _lift_folded(module, inputs, state if freeze else constants, freeze, set(tensors))
    module.recompile()
    return like(program, module, inputs, state, constants), report


def editable(program: ExportedProgram) -> tuple[GraphModule, dict[Node, InputSpec]]:
    """Copies of a program's graph and of what it says of each input, for `like`."""
    module = copy_graph(program.graph_module)
    specs = copy.deepcopy(program.graph_signature.input_specs)
    return module, dict(zip(module.graph.find_nodes(op="placeholder"), specs, strict=True))


def like(
    program: ExportedProgram,
    module: GraphModule,
    inputs: dict[Node, InputSpec],
    state: Mapping[str, Any],
    constants: Mapping[str, Any],
) -> ExportedProgram:
    """A program with another graph and other tensors, which is called in the same way."""
    rewritten = ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=_signature(module, inputs, program.graph_signature),
        state_dict=dict(state),
        range_constraints=copy.deepcopy(program.range_constraints),
        module_call_graph=_call_graph(program, module),
        example_inputs=program.example_inputs,
        constants=dict(constants),
        verifiers=program.verifiers,
    )
    copy_guards(program, rewritten)
    return rewritten


def _lift_folded(
    module: GraphModule,
    inputs: dict[Node, InputSpec],
    tensors: dict[str, Any],
    as_buffers: bool,
    taken: set[str],
) -> None:
    """An exported graph holds no tensors: it takes them as inputs, ahead of the user's.

    The names of dropped weights stay `taken`, or the module would go on following those.
    """
    graph = module.graph
    later = (node for node in graph.nodes if node not in inputs or inputs[node].kind in _LAST)
    first = next(later)
    lifted = []
    for node in graph.find_nodes(op="get_attr"):
        if not node.meta.pop("folded", False):
            continue
        name = str(node.target)
        while name in taken:
            name += "_"
        taken.add(name)
        tensors[name] = getattr(module, str(node.target))
        delattr(module, str(node.target))
        with graph.inserting_before(first):
            placeholder = graph.placeholder(f"{'b' if as_buffers else 'c'}_{name}")
        placeholder.target, placeholder.meta = placeholder.name, node.meta
        node.replace_all_uses_with(placeholder)
        lifted.append(node)
        kind = InputKind.BUFFER if as_buffers else InputKind.CONSTANT_TENSOR
        inputs[placeholder] = InputSpec(
            kind, TensorArgument(placeholder.name), name, as_buffers or None
        )
    for node in lifted:
        graph.erase_node(node)


def _signature(
    module: GraphModule, inputs: dict[Node, InputSpec], old: ExportGraphSignature
) -> ExportGraphSignature:
    outputs = copy.deepcopy(old.output_specs)
    returned: Any = module.graph.output_node().args[0]
    for spec, value in zip(outputs, returned, strict=True):
        if isinstance(value, Node):
            spec.arg.name = value.name
    ordered = [inputs[node] for node in module.graph.find_nodes(op="placeholder")]
    return ExportGraphSignature(ordered, outputs)


def _call_graph(program: ExportedProgram, module: GraphModule) -> list[Any]:
    """A submodule keeps its signature only if no fusion has crossed its boundary."""
    names = {"", *(node.name for node in module.graph.nodes)}
    root, *entries = map(copy.copy, program.module_call_graph)
    for at, entry in enumerate(entries):
        arguments = [*entry.signature.inputs, *entry.signature.outputs] if entry.signature else []
        if not all(argument.name in names for argument in arguments):
            entries[at] = dataclasses.replace(entry, signature=None)
    return [root, *entries]
