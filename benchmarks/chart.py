"""Draws each workload's ratios as bars from 1, on a logarithmic axis, so that a loss shows as plainly as a win."""

import math

_LEFT, _WIDTH, _ROW, _TOP = 110, 520, 27, 46
_TICKS = (0.5, 1, 2, 4, 8, 16, 32, 64)


def draw(ratios: dict[str, list[float]]) -> str:
    def x(ratio: float) -> float:
        return _LEFT + _WIDTH * math.log(min(max(ratio, _TICKS[0]), _TICKS[-1]) / _TICKS[0], _TICKS[-1] / _TICKS[0])

    bottom = _TOP + _ROW * len(ratios)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _WIDTH + 40}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="24">Speed over the faster of ONNX Runtime and OpenVINO, for three inputs each</text>',
    ]
    for tick in _TICKS:
        parts.append(f'<path d="M{x(tick):.1f} {_TOP - 6}V{bottom}" stroke="{"black" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x(tick):.1f}" y="{bottom + 16}" text-anchor="middle">{tick}x</text>')
    for row, (name, own) in enumerate(ratios.items()):
        top = _TOP + row * _ROW
        parts.append(f'<text x="{_LEFT - 8}" y="{top + 14}" text-anchor="end">{name}</text>')
        for number, ratio in enumerate(own):
            colour = "#2a6fb0" if ratio >= 1 else "#d1495b"
            parts.append(
                f'<path d="M{x(1):.1f} {top + 3 + 7 * number}H{x(ratio):.1f}" stroke="{colour}" stroke-width="6"/>'
            )
    return "\n".join([*parts, "</svg>\n"])
