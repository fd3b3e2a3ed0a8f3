"""`activation(x @ weight.T + bias) * factor + residual`, from one row to thousands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rewrite.kernels.cpu import few_rows, product, routing
from rewrite.kernels.cpu.elementwise import as_rows, dense
from rewrite.kernels.cpu.jit.builder import Builder
from rewrite.kernels.cpu.jit.machine import Planner
from rewrite.kernels.cpu.live import listed
from rewrite.kernels.cpu.product import Options, Product


def write(k: Builder, spec: Options) -> None:
    Product(k, spec).write()


class Layer:
    """The operands of a product as its kernels take them, and its result.

    `given` may have bias, factor, residual and live. If it has `chosen`, weight and bias are
    stacks, and that picks from them for each row of the result.
    """

    def __init__(
        self, planner: Planner, spec: Options, x: Tensor, weight: Tensor, given: dict[str, Any]
    ) -> None:
        self._planner, self._live, self._chosen = planner, given.get("live"), given.get("chosen")
        grouped = self._chosen is not None
        self.spec = spec._replace(listed=grouped or self._live is not None, grouped=grouped)
        self.experts, features = len(weight) * grouped, weight.shape[-2] // (1 + spec.gated)
        batch = given["chosen"].shape if grouped else x.shape[:-1]
        self.out = out = planner.empty((*batch, features), x.dtype)
        self.rows = batch.numel()
        self.sizes = self.rows, features, x.shape[-1], spec.gated
        if spec.weight != "packed":
            weight = as_rows(planner, weight.mT if spec.weight == "by columns" else weight)
        self.tensors = dict(x=as_rows(planner, x), weight=weight, out=out)
        self.tensors["bias"] = dense(planner, given["bias"])
        for name in ("factor", "residual"):
            self.tensors[name] = as_rows(planner, given.get(name), out.shape)

    def launch_blocked(self, kernel: Callable[..., None], **numbers: Any) -> Tensor:
        """For a kernel that `Product.write` has written."""
        dtype = self.tensors["x"].dtype
        numbers |= product.blocking(self._planner.target, *self.sizes, dtype, self.experts)
        if self._live is not None:
            numbers["found"] = listed(self._planner, self._live, self.out)
        return self.launch(kernel, **numbers)

    def launch(self, kernel: Callable[..., None], **numbers: Any) -> Tensor:
        if self._chosen is not None:
            numbers |= routing.routed(self._planner, self._chosen, self.experts, numbers["height"])
        kernel(**numbers, repeats=self.rows // len(self.tensors["x"]))
        return self.out


def launch(
    planner: Planner, x: Tensor, weight: Tensor, spec: Options, packed: Any = None, **given: Any
) -> Tensor:
    """For `given`, see `Layer`. If `packed`, `panels.pack_weight` stands for the weight."""
    by_columns = weight.stride(-1) != 1 and weight.stride(-2) == 1
    layout: Any = "packed" if packed else "by columns" if by_columns else "by rows"
    layer = Layer(planner, spec._replace(weight=layout), x, weight, given)
    # Both are built now, so that no later length waits for the compiler.
    many = planner.kernel(write, layer.spec, **layer.tensors)
    if limit := few_rows.max_rows(x.dtype, layout):
        spec = layer.spec._replace(listed=layer.spec.grouped)
        few = planner.kernel(few_rows.write, spec, **layer.tensors)
        if layer.rows <= limit * max(layer.experts // 2, 1):
            numbers = few_rows.blocking(planner.target, *layer.sizes)
            return layer.launch(few, height=limit, **numbers)
    return layer.launch_blocked(many)
