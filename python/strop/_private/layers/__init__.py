"""Makes a capture cost by the kinds of layer, and not by their number.

Dynamo traces two layers of a kind. The first is a *witness* of what layers share, and the second is
the *template*. Each later one that is their twin, and is called alike, is a *repeat*: one node that
stands for the template's nodes on other tensors. Any doubt leaves a layer to Dynamo.
"""

from strop._private.layers.lowering import functionalise_layers
from strop._private.layers.repeats import Body, Repeat, repeat_of, with_layers_inlined
from strop._private.layers.tracing import repeating_layers
from strop._private.layers.twins import TwinGuard, builtin_base

__all__ = [
    "Body",
    "Repeat",
    "TwinGuard",
    "builtin_base",
    "functionalise_layers",
    "repeat_of",
    "repeating_layers",
    "with_layers_inlined",
]
