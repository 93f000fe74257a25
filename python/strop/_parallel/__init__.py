"""Data parallelism: ranks, and models that are sharded or replicated over them."""

from strop._parallel.data_parallel import (
    Mesh,
    Slice,
    broadcast_buffers,
    parallel_models,
    parallel_models_in,
    ranks_sharing,
    set_mesh,
    slice_of,
)
from strop._parallel.gathering import gathered, listing_slices
from strop._parallel.meta_init import Init, initialise, move_real_tensors
from strop._parallel.optimizer_checks import check_optimizer
from strop._parallel.optimizer_state import (
    is_whole_state,
    own_optimizer_state,
    whole_optimizer_state,
)
from strop._parallel.precision import Precision
from strop._parallel.process_group import (
    RankError,
    Timeout,
    has_rank,
    is_interactive,
    join_group,
    launch_ranks,
    ranks_are_started,
    run_on_ranks,
    timeout_seconds,
    together,
)
from strop._parallel.sharding import Model, Units, parameter_names, set_up_model, shard, units_among
from strop._parallel.slice_guard import guarding
from strop._parallel.sparse_gradients import accept_sparse_gradients, clip_values
from strop._parallel.uneven_inputs import joining

__all__ = [
    "Init",
    "Mesh",
    "Model",
    "Precision",
    "RankError",
    "Slice",
    "Timeout",
    "Units",
    "accept_sparse_gradients",
    "broadcast_buffers",
    "check_optimizer",
    "clip_values",
    "gathered",
    "guarding",
    "has_rank",
    "initialise",
    "is_interactive",
    "is_whole_state",
    "join_group",
    "joining",
    "launch_ranks",
    "listing_slices",
    "move_real_tensors",
    "own_optimizer_state",
    "parallel_models",
    "parallel_models_in",
    "parameter_names",
    "ranks_are_started",
    "ranks_sharing",
    "run_on_ranks",
    "set_mesh",
    "set_up_model",
    "shard",
    "slice_of",
    "timeout_seconds",
    "together",
    "units_among",
    "whole_optimizer_state",
]
