"""Draws throughput against latency as SVG, from files that `sluice bench --measure sweep-N --json` wrote.

Usage: python tools/plot_sweep.py MODEL.json... > plot.svg
"""

import json
import math
import sys
from html import escape
from pathlib import Path

WIDTH, HEIGHT, MARGIN = 640, 360, 56
COLOURS = ["#0b6bcb", "#c2410c", "#15803d"]
MS_TICK, RATE_TICK = 5, 1000

Point = tuple[str, float, float]  # clients, ms a token, tokens a second


def read_sweep(path: Path) -> list[Point]:
    measures = json.loads(path.read_text())
    return [
        (name.removeprefix("serve-"), result["mean_token_ms"], result["value"])
        for name, result in measures.items()
        if name.startswith("serve-")
    ]


def label(x: float, y: float, text: object, anchor: str = "middle", colour: str = "#333") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{escape(str(text))}</text>'


def draw(sweeps: dict[str, list[Point]]) -> str:
    points = [point for sweep in sweeps.values() for point in sweep]
    most_ms = math.ceil(max(ms for _, ms, _ in points) / MS_TICK) * MS_TICK
    most_rate = math.ceil(max(rate for _, _, rate in points) / RATE_TICK) * RATE_TICK

    def x(ms: float) -> float:
        return MARGIN + ms / most_ms * (WIDTH - 2 * MARGIN)

    def y(rate: float) -> float:
        return HEIGHT - MARGIN - rate / most_rate * (HEIGHT - 2 * MARGIN)

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for tick in range(0, most_rate + 1, RATE_TICK):
        parts.append(f'<path d="M{x(0):.0f} {y(tick):.0f}H{x(most_ms):.0f}" stroke="#ddd"/>')
        parts.append(label(x(0) - 8, y(tick) + 4, tick, "end"))
    parts += [label(x(ms), y(0) + 18, ms) for ms in range(0, most_ms + 1, MS_TICK)]
    parts.append(label(WIDTH / 2, HEIGHT - 14, "ms between a client's tokens; points give the number of clients"))
    parts.append(label(12, MARGIN - 24, "output tokens a second", "start"))
    for index, (name, sweep) in enumerate(sweeps.items()):
        colour = COLOURS[index % len(COLOURS)]
        line = " ".join(f"{x(ms):.0f},{y(rate):.0f}" for _, ms, rate in sweep)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for clients, ms, rate in sweep:
            parts.append(f'<circle cx="{x(ms):.0f}" cy="{y(rate):.0f}" r="3" fill="{colour}"/>')
            parts.append(label(x(ms) - 6, y(rate) - 4, clients, "end", colour))
        parts.append(label(WIDTH - MARGIN, 20 + 16 * index, name, "end", colour))
    style = 'font-family="sans-serif" font-size="12"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" {style}>'
    return "\n".join([opening, *parts, "</svg>"])


if __name__ == "__main__":
    print(draw({Path(name).stem: read_sweep(Path(name)) for name in sys.argv[1:]}))
