"""Strop against its peers on the reference workloads. Run `python -m bench --help`."""

import os

os.environ.setdefault("STROP_CACHE_DIR", "")  # The time to the first result includes a capture.
