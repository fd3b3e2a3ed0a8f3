"""`train()` and `eval()` of a rewritten module, whose graph stays as it was traced."""

from __future__ import annotations

import types
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from rewrite.compat.operators import OpOverload, short_name
from rewrite.frontends.subgraphs import all_nodes
from rewrite.ops import schemas


@dataclass(frozen=True)
class Mode:
    """In which mode a program was traced."""

    training: bool
    is_mixed: bool
    """Whether a part of the model was in the other mode, or its own is in doubt."""
    trains: str | None
    """A call that would act otherwise in eval mode, if there is one."""

    @staticmethod
    def of(model: object, modules: Iterable[nn.Module], program: ExportedProgram) -> Mode:
        flags = {module.training for module in modules}
        calls = filter(_is_training, all_nodes(program.graph_module))
        trains = None if flags == {False} else next((short_name(n.target) for n in calls), None)
        owner = getattr(model, "__self__", model)
        training = owner.training if isinstance(owner, nn.Module) else trains is not None
        return Mode(training, (not training) in flags, trains)

    def fix(self, module: GraphModule) -> None:
        """Export refuses `eval()` and `train()` alike; asking for the traced mode is harmless."""

        def train(own: GraphModule, mode: bool = True) -> GraphModule:
            self._check(mode)
            return own

        module.training = self.training
        module.train = types.MethodType(train, module)  # type: ignore[method-assign]
        module.eval = types.MethodType(nn.Module.eval, module)  # type: ignore[method-assign]

    def _check(self, training: bool) -> None:
        advice = f"call {'train' if training else 'eval'}() on the model, and rewrite it again"
        other = "eval" if training else "training"
        if training != self.training:
            raise RuntimeError(f"this module was traced in {other} mode; {advice}")
        if self.trains and not training:
            raise RuntimeError(
                f"this module's `{self.trains}` was traced in training mode; {advice}"
            )
        if self.is_mixed:
            warnings.warn(
                f"parts of this module were traced in {other} mode, and stay in it; {advice}",
                stacklevel=3,
            )


def _is_training(node: Node) -> bool:
    """Whether a call drops elements, or updates statistics, as in training mode."""
    if not isinstance(node.target, OpOverload):
        return False
    args = schemas.by_name(node.target, node.args, node.kwargs)
    if "running_mean" in args:
        return args["running_mean"] is not None and bool(
            args.get("training") or args.get("use_input_stats")
        )
    is_on = args.get("train") or args.get("training") or args.get("dropout_p")
    return bool(is_on) and 0 not in (args.get("p"), args.get("dropout"))
