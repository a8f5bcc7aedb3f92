"""Draws docs/performance.svg from the tables of docs/performance.md.

cd tests && python -m bench.chart
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")
WIDTH, LABELS, PLOT, ROW = 780, 340, 320, 20  # pixels


def numbers(cell: str) -> list[float]:
    return [float(each.replace(",", "")) for each in re.findall(r"\d[\d,]*(?:\.\d+)?", cell)]


class Tables:
    def __init__(self, page: str):
        self.rows: list[dict[str, str]] = []
        for table in re.findall(r"(?m)(?:^\|.*\n)+", page):
            heads, _, *rows = (line.split("|")[1:-1] for line in table.splitlines())
            self.rows += [dict(zip(map(str.strip, heads), row, strict=True)) for row in rows]

    def cell(self, words: str, column: str) -> str:
        """Of the first row that has these words, and a column whose head begins so."""
        for row in self.rows:
            for head, cell in row.items():
                if head.startswith(column) and words in "|".join(row.values()):
                    return cell
        raise LookupError(f"{PAGE.name} has no row with '{words}' and a column '{column}'")

    def first(self, words: str, column: str) -> float:
        return numbers(self.cell(words, column))[0]


@dataclass
class Bar:
    label: str
    ratio: float
    note: str = ""


def beside_floors(tables: Tables) -> list[Bar]:
    def bar(label: str, words: str) -> Bar:
        ms, floor = (
            numbers(re.findall(r"[\d.,]+ ms", tables.cell(words, column))[0])[0]
            for column in ("Measured", "Floor")
        )
        return Bar(label, ms / floor, f", {ms:g} ms")

    return [
        bar("V4-Flash, a token at 8K", "V4, one sequence, 8K"),
        bar("V4-Flash, a token at 1M", "The same at 1M"),
        bar("V4-Flash, a step of 64 sequences", "64 sequences of 8K"),
        bar("V4-Flash, a round of 5 drafts, synthetic routing", "5 drafts, DSpark"),
        bar("V4-Flash, prefill of 8K", "Prefill of 8,192 tokens"),
        bar("V4-Flash, one rank of 8, no interconnect", "V4, one rank of 8"),
        bar("Qwen3-30B-A3B's shape, a token at 4K", "Qwen3-30B-A3B's shape in BF16"),
        bar("Qwen3.8-Flash-Next, a token at 4K", "with NVFP4 experts resident"),
    ]


def beside_baselines(tables: Tables) -> list[Bar]:
    def by_times(label: str, words: str, theirs: str) -> Bar:
        return Bar(label, tables.first(words, theirs) / tables.first(words, "Shoal"))

    def by_rates(label: str, words: str, column: str) -> Bar:
        ours, theirs = numbers(tables.cell(words, column))
        return Bar(label, ours / theirs)

    blas, rebuilt = "cuBLASLt, the model's", "built for the processor"
    return [
        by_times("transformers: 4 layers of V4, decode", "A decoded token", "transformers"),
        by_times("transformers: 4 layers of V4, prefill", "Prefill of 2,304", "transformers"),
        by_times("cuBLASLt: an FP8 product, 1 row", "`wo_b`", blas),
        Bar(
            "cuBLAS and cuDNN: a block of H3",
            tables.first("All of it", "The libraries") / tables.first("All of it", "NVFP4"),
        ),
        by_rates("llama.cpp: trained SmolLM2 on 2 cores, decode", rebuilt, "Decode"),
        by_rates("llama.cpp: trained SmolLM2 on 2 cores, prefill", rebuilt, "Prefill"),
    ]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words, quote=False)}</text>'


def panel(
    top: int, title: str, bars: list[Bar], scale: Callable[[float], float], least: float, one: str
) -> list[str]:
    """Bars begin at a ratio of 1, where a line stands, or at `least` if the scale has a zero."""
    low, high = scale(least), scale(max(bar.ratio for bar in bars))

    def place(ratio: float) -> float:
        return LABELS + PLOT * (scale(ratio) - low) / (high - low)

    shapes = [text(12, top, title, ' font-weight="bold"')]
    for number, bar in enumerate(bars, 1):
        y = top + ROW * number
        left, right = sorted([place(1 if least else 0), place(bar.ratio)])
        colour = "#2a78b5" if bar.ratio >= 1 else "#c2571a"
        shapes += [
            text(LABELS - 10, y, bar.label, ' text-anchor="end"'),
            f'<rect x="{left:.1f}" y="{y - 11}" width="{right - left:.1f}" height="14" '
            f'fill="{colour}"/>',
            text(right + 6, y, f"{bar.ratio:.{2 if bar.ratio < 5 else 1}f} ×{bar.note}"),
        ]
    length = ROW * len(bars) + 4
    shapes.append(f'<path d="M{place(1):.1f} {top + 5}v{length}" stroke="#222"/>')
    return [*shapes, text(place(1), top + length + 18, one, ' text-anchor="middle"')]


def draw(page: str) -> str:
    tables = Tables(page)
    floors, baselines = beside_floors(tables), beside_baselines(tables)
    second = 24 + ROW * (len(floors) + 3)
    height = second + ROW * (len(baselines) + 2)
    over_floor = "Time over the floor (lower is better): one H100, random weights"
    over_peer = "Speed over a baseline's in the same run (higher is better; log scale)"
    slowest = min(0.5, *(bar.ratio for bar in baselines))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        "<!-- Made from performance.md by tests/bench/chart.py. -->",
        '<rect width="100%" height="100%" fill="#fff"/>',
        *panel(24, over_floor, floors, lambda ratio: ratio, 0, "floor"),
        *panel(second, over_peer, baselines, math.log, slowest, "baseline"),
        "</svg>\n",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    CHART.write_text(draw(PAGE.read_text()))
