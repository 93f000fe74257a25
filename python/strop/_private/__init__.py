"""Every use of torch's private Python API. A new version of torch can break only this package."""

# ruff: noqa: E402, F401, F403

from strop._private import compatibility

compatibility.import_package(__path__)

from strop._private import forks, missing_guards, older_torch
from strop._private.aot import *
from strop._private.calls import *
from strop._private.devices import *
from strop._private.distributed import *
from strop._private.dynamo import *
from strop._private.exporting import *
from strop._private.guards import *
from strop._private.layers import *
from strop._private.names import *
from strop._private.portable import *
from strop._private.single_batches import *
from strop._private.state import *
from strop._private.stepping import *
from strop._private.tensors import *
from strop._private.threads import *
from strop._private.unchanged import *
from strop._private.writes import *
