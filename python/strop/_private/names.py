"""Dynamo's names for where it found things."""

import re

_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\[(['\"])([^'\"\]]+)\1\]")


def readable(text: str) -> str:
    """Turns `x._modules['fc']` into `x.fc`, just as Dynamo does in a node's stack of modules."""
    return _MEMBER.sub(r".\2", text)
