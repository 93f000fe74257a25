"""Makes one of Dynamo's captures serve another mode or another process.

Torch's own precompilation drops every guard on an object's identity, so it would miss a patched
function. A `Recipe` keeps them all, with a *fact* for each that any process can work out.
"""

from strop._private.portable.facts import UnportableError, digest_of, digest_of_code
from strop._private.portable.packing import pack_graph, pack_recipe, unpack_graph, unpack_recipe
from strop._private.portable.recipe import Recipe, recipe_of
from strop._private.portable.recorder import Recorder

__all__ = [
    "Recipe",
    "Recorder",
    "UnportableError",
    "digest_of",
    "digest_of_code",
    "pack_graph",
    "pack_recipe",
    "recipe_of",
    "unpack_graph",
    "unpack_recipe",
]
