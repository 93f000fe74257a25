"""Matrices of models, ops and types take turns by default, to keep `make test` short."""

import os

IS_WHOLE = bool(os.environ.get("STROP_TEST_WHOLE"))


def has_turn(index, every=2):
    return IS_WHOLE or index % every == 0
