"""Data parallelism: ranks, and models that are sharded or replicated over them."""

from strop._parallel.data_parallel import (
    Slice,
    parallel_models,
    parallel_models_in,
    ranks_sharing,
    slice_of,
)
from strop._parallel.gathering import gathered, listing_slices
from strop._parallel.meta_init import Init, initialise
from strop._parallel.optimizer_checks import check_optimizer, is_whole_state
from strop._parallel.precision import Precision
from strop._parallel.process_group import (
    RankError,
    Timeout,
    join_group,
    launch_ranks,
    ranks_are_started,
    timeout_seconds,
    together,
)
from strop._parallel.sharding import Model, Units, parameter_names, set_up_model, shard, units_among

__all__ = [
    "Init",
    "Model",
    "Precision",
    "RankError",
    "Slice",
    "Timeout",
    "Units",
    "check_optimizer",
    "gathered",
    "initialise",
    "is_whole_state",
    "join_group",
    "launch_ranks",
    "listing_slices",
    "parallel_models",
    "parallel_models_in",
    "parameter_names",
    "ranks_are_started",
    "ranks_sharing",
    "set_up_model",
    "shard",
    "slice_of",
    "timeout_seconds",
    "together",
    "units_among",
]
