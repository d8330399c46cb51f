"""Parsing of graphs in ONNX's text syntax."""

from onnx import parser

from ....export import SerializedModel


def parse_graph(graph_text: str) -> SerializedModel:
    """Parse `graph_text`, a graph without a model header, at opset 20."""
    return SerializedModel(
        parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {graph_text}').SerializeToString()
    )
