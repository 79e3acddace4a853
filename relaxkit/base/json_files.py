"""Reads the settings that are published beside a model."""

import json
from pathlib import Path
from typing import Any

from relaxkit.base.errors import RelaxkitError, file_errors


def read_bytes(path: Path) -> bytes:
    with file_errors("read", path):
        return path.read_bytes()


def read_json(path: Path, kind: type = dict) -> Any:
    return parse_json(read_bytes(path), path, kind)


def parse_json(content: bytes, source: Any, kind: type = dict) -> Any:
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise RelaxkitError(f"cannot read {source}: it is not JSON ({error})") from error
    if not isinstance(fields, kind):
        raise RelaxkitError(f"cannot read {source}: it is not a JSON {'object' if kind is dict else 'list'}")
    return fields
