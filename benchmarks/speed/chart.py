"""The monitor's cost against the size of the fleet, as SVG."""

import math
from collections.abc import Iterator

_WIDTH, _HEIGHT, _LEFT, _TOP = 300, 170, 50, 35


def draw(sizes: dict[str, dict[str, float]]) -> str:
    def panel(key: str, title: str, step: float, shift: int) -> str:
        points = [(int(agents), figures[key]) for agents, figures in sizes.items()]
        return (
            f'<g transform="translate({shift + _LEFT} {_TOP})">{"".join(_panel(points, title, step))}</g>\n'
        )

    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 255" font-family="sans-serif" font-size="12">\n'
        '<rect width="760" height="255" fill="white"/>\n'
        f"{panel('cores', 'Monitor CPU, cores', 0.1, 0)}{panel('megabytes', 'Monitor memory, MB', 100, 380)}</svg>\n"
    )


def _panel(points: list[tuple[int, float]], title: str, step: float) -> Iterator[str]:
    ticks = math.ceil(max(value for _, value in points) / step)
    places = [
        (_WIDTH * agents / points[-1][0], _HEIGHT * (1 - value / step / ticks)) for agents, value in points
    ]
    yield f'<text y="-15" font-weight="bold">{title}</text>'
    for tick in range(ticks + 1):
        y = _HEIGHT * (1 - tick / ticks)
        yield f'<path d="M0 {y:.0f}h{_WIDTH}" stroke="#ddd"/>'
        yield f'<text x="-6" y="{y + 4:.0f}" text-anchor="end">{tick * step:g}</text>'
    line = " ".join(f"{x:.0f},{y:.0f}" for x, y in places)
    yield f'<polyline points="{line}" fill="none" stroke="#2563eb" stroke-width="2"/>'
    for (agents, _), (x, y) in zip(points, places, strict=True):
        yield f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3.5" fill="#2563eb"/>'
        yield f'<text x="{x:.0f}" y="{_HEIGHT + 17}" text-anchor="middle">{agents:,}</text>'
    yield f'<text x="{_WIDTH // 2}" y="{_HEIGHT + 37}" text-anchor="middle">agents, 8 workers each, at 1 s</text>'
