"""Gets a capture for a call that has none: one in memory, one on disk, or a new trace."""

from strop._compiler.capturing.handler import entry_for, handler
from strop._compiler.capturing.policy import Policy, current

__all__ = ["Policy", "current", "entry_for", "handler"]
