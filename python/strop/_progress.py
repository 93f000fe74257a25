import contextlib
from collections.abc import Callable, Iterator

_BIG = 128 << 20


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], object]]:
    """Counts the bytes of a big transfer, on a terminal."""
    if total < _BIG:
        yield int
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        yield bar.update
