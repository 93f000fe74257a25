"""What Strop changes in Transformers' `generate`. Models that are not compiled see none of it."""

from strop._compiler.generating.banned_tokens import quicken_bans
from strop._compiler.generating.growing_caches import is_generates_own, watch_generate

__all__ = ["is_generates_own", "quicken_bans", "watch_generate"]
