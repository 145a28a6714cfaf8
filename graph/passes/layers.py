"""The pass that makes one op of each fully connected layer."""

from collections.abc import Sequence

from slotgraph.graph.ir import Graph, Op
from slotgraph.graph.passes.editor import Editor, rewrite, use_counts


def fuse_layers(graph: Graph) -> Graph:
    """Fuses a matrix product with the bias and the ReLU after it, unless another op reads a value between."""
    uses = use_counts(graph)

    def rule(editor: Editor, op: Op) -> Sequence[str] | None:
        types = [editor.types[name] for name in op.inputs]
        before = editor.producers[op.inputs[0]] if op.inputs else op
        extensible = before.kind == "layer" and not before.attrs["relu"] and before.stage == op.stage
        extensible = extensible and uses[before.output] == 1
        if op.kind == "matmul" and types[0].batched and len(types[1].shape) == 2:
            fused = editor.add(op, "layer", op.inputs, relu=False)
        elif (
            op.kind == "add"
            and extensible
            and len(before.inputs) == 2
            and types[1].shape == before.type.shape[-1:]
        ):
            fused = editor.add(op, "layer", [*before.inputs, op.inputs[1]], relu=False)
        elif op.kind == "relu" and extensible:
            fused = editor.add(op, "layer", before.inputs, relu=True)
        else:
            return None
        uses[fused[0]] = uses[op.output]
        return fused

    return rewrite(graph, rule)
