"""What `make test-gpu` and `make carry` do. It imports nothing beyond Python's own library."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CARRIED = ROOT / "carried"
BUILD = ROOT / "build/gpu"
SITE = BUILD / "site"  # The carried packages that the machine lacks.
INSTALLED = BUILD / "installed"  # Strop.


class Failure(Exception):
    """Its message tells the user all that is needed."""
