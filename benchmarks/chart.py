"""Draws docs/speed.svg from the first table of docs/performance.md, so that the two can't disagree.

python benchmarks/chart.py
"""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"relight": "#d9480f", "llama.cpp": "#495057", "vLLM": "#748ffc", "OpenVINO GenAI": "#adb5bd"}
LEFT, WIDTH, BAR, TOP = 120, 500, 16, 62


def read_table() -> dict[str, dict[str, float]]:
    """Tokens a second, by workload and engine."""
    table = re.search(r"(^\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines())
    return {row[0]: {name: float(row[header.index(name)].split()[0]) for name in COLOURS} for row in rows}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def bar(x: float, y: float, width: float, name: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 3}" fill="{COLOURS[name]}"/>'


def main() -> None:
    shapes = [text(LEFT, 22, "Tokens a second. Each workload has its own scale.")]
    for index, name in enumerate(COLOURS):
        shapes += [bar(LEFT + 110 * index, 33, BAR - 3, name), text(LEFT + 110 * index + 18, 44, name)]
    y = TOP
    for workload, speeds in read_table().items():
        shapes.append(text(LEFT - 10, y + 2 * BAR + 3, workload, "end"))
        for name, speed in speeds.items():
            width = WIDTH * speed / max(speeds.values())
            shapes += [bar(LEFT, y, width, name), text(LEFT + width + 6, y + 11, f"{speed:g}")]
            y += BAR
        y += BAR
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{y}" font-family="sans-serif" font-size="13">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    (DOCS / "speed.svg").write_text("\n".join([opening, background, *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
