"""`strop.compile`: captures a module's calls, and hands their graphs to the engine."""

from strop._compiler.api import compile, reach_children, restore
from strop._compiler.compiled_call import CompiledCall
from strop._compiler.dropout import dropout_in_torch, tracing_dropout
from strop._compiler.dynamo_backend import Capture, backend
from strop._compiler.effects import require_functional
from strop._compiler.encoder_padding import as_fast_path
from strop._compiler.recurrent import whole_recurrent_layers
from strop._compiler.reporting import EngineModule, Report, explain
from strop._compiler.symbolic_sizes import UntranslatableError
from strop._compiler.training import translate_joint
from strop._compiler.translation import InputFacts, Translation
from strop._compiler.undecomposed_ops import export_table, whole_resizes

__all__ = [
    "Capture",
    "CompiledCall",
    "EngineModule",
    "InputFacts",
    "Report",
    "Translation",
    "UntranslatableError",
    "as_fast_path",
    "backend",
    "compile",
    "dropout_in_torch",
    "explain",
    "export_table",
    "reach_children",
    "require_functional",
    "restore",
    "tracing_dropout",
    "translate_joint",
    "whole_recurrent_layers",
    "whole_resizes",
]
