"""What a session's profiler has recorded."""

import json
from collections import defaultdict
from typing import Any

import attrs

from onnxbind._util import StrPath, public, write_atomically


@public
@attrs.frozen
class Profile:
    """The `events` of a session's calls, in Chrome's trace format. `Session.end_profiling` gives it."""

    events: list[dict[str, Any]] = attrs.field(repr=False)

    def seconds_by_operator(self) -> dict[str, float]:
        """The time that each kind of operator took, the longest first."""
        seconds: dict[str, float] = defaultdict(float)
        for event in self.events:
            if event.get("cat") == "Node" and "op_name" in event.get("args", {}):
                seconds[event["args"]["op_name"]] += event.get("dur", 0) / 1e6
        return dict(sorted(seconds.items(), key=lambda item: -item[1]))

    def save(self, path: StrPath) -> None:
        """Write a file that Perfetto and Chrome's trace viewer open."""
        write_atomically(path, json.dumps(self.events))
