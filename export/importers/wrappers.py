"""Unwrap modules from torch's wrappers for parallel training, compilation and export."""

import contextlib
from collections.abc import Iterator

import torch

_PARALLEL_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def unwrap_module(source: torch.nn.Module | torch.export.ExportedProgram) -> torch.nn.Module:
    """Return the module inside an ExportedProgram, a data-parallel wrapper or a compiled module."""
    if isinstance(source, torch.export.ExportedProgram):
        return source.module()
    inner = dict(source.named_children()).get("module" if isinstance(source, _PARALLEL_WRAPPERS) else "_orig_mod")
    return source if inner is None else unwrap_module(inner)


def get_captured_inputs(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return the fake tensors that torch.export captured `module` with, or [] for any other module."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    inputs = (node.meta.get("val") for node in nodes if node.op == "placeholder")
    return [value for value in inputs if isinstance(value, torch.Tensor)]


@contextlib.contextmanager
def use_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode, with submodules unwrapped and compilation off, within the context."""
    with contextlib.ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for parent in list(module.modules()):
            stack.callback(setattr, parent, "training", parent.training)
            for name, child in list(parent.named_children()):
                if (inner := unwrap_module(child)) is not child:
                    stack.callback(setattr, parent, name, child)
                    setattr(parent, name, inner)
        if not get_captured_inputs(module):  # its mode was fixed when it was captured
            module.eval()
        yield
