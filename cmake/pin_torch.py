"""Package metadata: the extension needs the minor version of torch that it is built against."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[1]


class Metadata:
    _state = "wheel"

    def build_state(self, build_state: str) -> None:
        self._state = build_state

    def dynamic_metadata(
        self, _settings: Mapping[str, Any], _project: Mapping[str, Any]
    ) -> dict[str, Any]:
        torch = ".".join(version("torch").split(".")[:2])
        (ours,) = re.findall(
            r"project\(strop VERSION (\S+)", (_ROOT / "CMakeLists.txt").read_text()
        )
        # A source distribution suits any torch, and what pip builds from one must keep its version.
        is_source = self._state == "sdist" or (_ROOT / "PKG-INFO").exists()
        return {
            "version": ours if is_source else f"{ours}+torch{torch}",
            "dependencies": [f"torch=={torch}.*", "tqdm"],
        }

    def dynamic_wheel(self, _settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}
