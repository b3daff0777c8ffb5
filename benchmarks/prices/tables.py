"""Writes a device's price file."""

import json
import re
from pathlib import Path

from ck_py.generator import Target
from ck_py.generator.prices import FORMAT, table_for

from .measurements import Measurements
from .model import Floats


def write_table(measurements: Measurements, prices: Floats, folder: Path, names: str = "*") -> Path:
    """Into the file that names the device. One that only borrowed a file gets its own."""
    target, model = Target.parse(measurements.target), measurements.model
    old, own = table_for(target, model, folder), f"{target.platform}:{model}"
    name, serves, base = old.name, old.serves, old.base
    if own not in serves:
        name = "_".join([target.backend, *re.findall("[a-z0-9]+", model.lower())])
        serves, base = (own,), base or old.name
    source = f"from {len(measurements.fitted)} problems on {measurements.hardware}"
    origin = f"python -m benchmarks.prices, {source}"
    if names != "*":
        origin = f"{old.origin}; then {names}, {source}"
    header = {"format": FORMAT, "serves": serves, "origin": origin, "base": base}
    lines = [f"{key} = {json.dumps(value)}" for key, value in header.items() if value]
    lines += ["", "[prices]"]
    lines += [f"{key} = {price:g}" for key, price in zip(old.prices, prices, strict=True)]
    path = folder / f"{name}.toml"
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path
