"""A graph as text, one node a line."""

import textwrap

from pydnn.graph.graph import Graph
from pydnn.graph.node import Node


def listing(graph: Graph) -> str:
    """Numbers stand where they are used, and broadcasts show only in the types."""
    names: dict[Node, str] = {x: x.attrs["name"] for x in graph.inputs}
    lines = [f"graph({', '.join(f'{name}: {x.type}' for x, name in names.items())}):"]
    for node in graph.nodes:
        if node.number is not None:
            names[node] = f"{node.number:g}"
        elif node.op == "broadcast":
            names[node] = names[node.inputs[0]]
        elif node not in names:
            names[node] = f"%{len(lines)}"
            lines.append(_line(node, names, graph.labels.get(node)))
    lines.append(f"  return {', '.join(names[node] for node in graph.outputs)}")
    return "\n".join(lines)


def _line(node: Node, names: dict[Node, str], label: str | None) -> str:
    graphs = {name: value for name, value in node.attrs.items() if isinstance(value, Graph)}
    hidden = {"shape", "value", "dtype", *graphs}
    words = [names[x] for x in node.inputs]
    words += [f"{name}={value}" for name, value in node.attrs.items() if name not in hidden]
    line = f"  {names[node]}: {list(node.results) or node.type} = {node.op}({', '.join(words)})"
    inner = (textwrap.indent(f"{name} = {listing(body)}", "    ") for name, body in graphs.items())
    return "\n".join([f"{line}  # {label}" if label else line, *inner])
