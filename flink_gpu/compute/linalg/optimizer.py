"""Rewrites an expression so that no distributed matrix is transposed.

Transposes move towards the root until a product absorbs them or two cancel. The plan has three more
operations than the expression: "gram" (AᵀA), "cross" (AᵀB) and "outer" (ABᵀ). Only an operation on each
element of A and Bᵀ, or `map_blocks` on Aᵀ, leaves a transpose that has to move data.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from flink_gpu.compute.linalg import expression
from flink_gpu.compute.linalg.expression import Node


@dataclass(frozen=True)
class Plan:
    """The result is `node`, or its transpose. Only a distributed node is ever left `transposed`."""

    node: Node
    transposed: bool = False

    @property
    def T(self) -> Plan:
        if self.node.distributed:
            return Plan(self.node, not self.transposed)
        return Plan(self.node.inputs[0] if self.node.op == "transpose" else expression.transpose(self.node))

    def by_rows(self) -> Node:
        """The result itself, even if data must move."""
        return expression.transpose(self.node) if self.transposed else self.node


def optimize(root: Node) -> Plan:
    plans: dict[Node, Plan] = {}
    for node in expression.walk(root):
        operands = [plans[operand] for operand in node.inputs]
        match node.op:
            case "transpose":
                plan = operands[0].T
            case "product":
                plan = _plan_product(node.inputs[0], operands[1], plans)
            case "elementwise":
                plan = _plan_elementwise(node.detail, *operands)
            case "reduce" if operands[0].transposed:
                kind, axis = node.detail
                plan = Plan(expression.reduce(operands[0].node, kind, 1 - axis)).T
            case "cast":
                plan = replace(operands[0], node=expression.cast(operands[0].node, node.dtype))
            case _:
                plan = Plan(expression.with_inputs(node, *(operand.by_rows() for operand in operands)))
        plans[node] = plan
    return plans[root]


def _plan_product(left: Node, right: Plan, plans: dict[Node, Plan]) -> Plan:
    # (XY)v is X(Yv): two products with a vector, and XY is never formed.
    while left.op == "product" and right.by_rows().shape[1] == 1 and not right.node.sparse:
        left, right = left.inputs[0], _product(plans[left.inputs[1]], right)
    return _product(plans[left], right)


def _product(left: Plan, right: Plan) -> Plan:
    if right.node.distributed and (not left.node.distributed or (left.transposed and right.transposed)):
        return _product(right.T, left.T).T
    whole = expression.product(left.by_rows(), right.by_rows())
    if left.transposed:
        if left.node is right.node:
            return Plan(replace(whole, op="gram", inputs=(left.node,), distributed=False))
        return Plan(replace(whole, op="cross", inputs=(left.node, right.node), distributed=False))
    if right.transposed:
        return Plan(replace(whole, op="outer", inputs=(left.node, right.node)))
    return Plan(whole)


def _plan_elementwise(symbol: str, left: Plan, right: Plan) -> Plan:
    distributed = [side for side in (left, right) if side.node.distributed]
    if distributed and all(side.transposed for side in distributed):
        return Plan(expression.elementwise(symbol, left.T.node, right.T.node)).T
    return Plan(expression.elementwise(symbol, left.by_rows(), right.by_rows()))


def explain(plan: Plan) -> str:
    """Describe the plan, an operation a line, with its operands indented below it."""
    lines = ["transpose: a view of the result, nothing moves"] if plan.transposed else []
    shown: set[Node] = set()
    pending = [(plan.node, len(lines))]
    while pending:
        node, depth = pending.pop()
        kind = f"{'sparse' if node.sparse else 'dense'} {node.dtype}"
        place = "by rows" if node.distributed else "whole on each worker"
        again = node in shown and node.inputs
        facts = "as above" if again else f"{expression.show(node.shape)}, {kind}, {place}"
        lines.append(f"{'  ' * depth}{_describe(node)} [{facts}]")
        if not again:
            pending.extend((operand, depth + 1) for operand in reversed(node.inputs))
        shown.add(node)
    return "\n".join(lines)


def _describe(node: Node) -> str:
    match node.op:
        case "source":
            return f"table of {node.detail.form} ({', '.join(node.detail.fields)})"
        case "transpose":
            return (
                "transpose: columns are exchanged between workers" if node.distributed else "transposed view"
            )
        case "gram":
            return "gram A.T @ A: one pass over A, summed over workers"
        case "cross":
            return "cross A.T @ B: rows aligned by index, summed over workers"
        case "outer":
            return "outer A @ B.T: the rows of B are sent to each worker"
        case "product":
            return "product A @ B" + (": the rows of B are sent to each worker" * node.inputs[1].distributed)
        case "elementwise":
            aligned = all(operand.distributed for operand in node.inputs)
            return f"elementwise A {node.detail} B" + (": rows aligned by index" * aligned)
        case "reduce":
            return f"{node.detail[0]} of each {'row' if node.detail[1] else 'column'}"
    return node.op
