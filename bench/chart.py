#!/usr/bin/env python3
"""Draws cold load times from full_size.py's JSON as an SVG: `chart.py ROWS.json... > docs/cold-load.svg`."""

import json
import sys
from pathlib import Path

NAMES = {
    "download": "s5cmd, then load",
    "streamer": "Run:ai streamer",
    "no-copies": "--loader-copies 0",
    "mountpoint": "Mountpoint",
    "mountpoint-cache": "Mountpoint, cached",
}
VARIANTS = {"no-passthrough", "ceiling", "release"}
LEFT, WIDTH, STEP = 140, 440, 30

rows = [{**row, "seconds": row["cold_seconds"]} for name in sys.argv[1:] for row in json.loads(Path(name).read_text())]
rows = sorted((row for row in rows if row["contestant"] not in VARIANTS), key=lambda row: row["seconds"])
scale, height = WIDTH / rows[-1]["seconds"], 70 + STEP * len(rows)
floor = rows[0]["seconds"] / rows[0]["over_floor"]
print(f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{height}" font-family="sans-serif" font-size="14">')
print('<rect width="100%" height="100%" fill="white"/>')
print('<text x="10" y="22" font-weight="bold">Cold load of a 16 GB model, in seconds</text>')
for number, row in enumerate(rows):
    name, y, length = row["contestant"], 38 + STEP * number, row["seconds"] * scale
    colour = "#1463c7" if name in ("weightfs", "no-copies") else "#aab2bb"
    print(f'<text x="{LEFT - 8}" y="{y + 16}" text-anchor="end">{NAMES.get(name, name)}</text>')
    print(f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="22" fill="{colour}"/>')
    print(f'<text x="{LEFT + length + 6:.0f}" y="{y + 16}">{row["seconds"]:.1f}</text>')
x = LEFT + floor * scale
print(f'<path d="M{x:.0f} 32V{height - 26}" stroke="black" stroke-dasharray="3"/>')
print(f'<text x="{x:.0f}" y="{height - 10}" text-anchor="middle">the link alone: {floor:.1f}</text></svg>')
