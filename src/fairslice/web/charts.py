"""Line charts as SVG paths: a service's traffic, and a run's use of its GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo

from fairslice.execution.gpu_history import GpuHistory, Readings
from fairslice.model.plan_views import SurgeView, TrafficView
from fairslice.model.units import Millis

WIDTH, HEIGHT = 480, 120


@dataclass(frozen=True, slots=True)
class _Scale:
    """For `count` values, evenly spaced, from zero to `top`."""

    count: int
    top: float

    def point(self, index: float, value: float) -> str:
        x, y = (index + 0.5) * WIDTH / self.count, HEIGHT * (1 - value / (self.top or 1))
        return f"{x:.1f},{y:.1f}"

    def line(self, values: Sequence[float | None]) -> str:
        """With a break at each gap."""
        return "".join(
            f"{'L' if n and values[n - 1] is not None else 'M'}{self.point(n, value)}h0"
            for n, value in enumerate(values)
            if value is not None
        )


@dataclass(frozen=True, slots=True)
class TrafficChart:
    top: float
    real: str
    median: str
    band: str
    surges: str
    ticks: list[tuple[float, str]]


def traffic_chart(
    hours: Sequence[TrafficView], surges: Sequence[SurgeView], zone: tzinfo
) -> TrafficChart:
    def place(timestamp: str) -> float:
        """Of a moment, in the hours' numbers. An hour's point is at its middle."""
        since = datetime.fromisoformat(timestamp) - datetime.fromisoformat(hours[0].hour)
        return min(max(since / timedelta(hours=1), 0), len(hours)) - 0.5

    shown = [(a, b, s.rate) for s in surges if (a := place(s.start)) < (b := place(s.end))]
    rates = [rate or 0 for hour in hours for rate in (hour.rate, hour.p90)]
    scale = _Scale(len(hours), max(rates + [rate for _, _, rate in shown]))
    known = [(n, h.p50, h.p90) for n, h in enumerate(hours) if h.p50 is not None and h.p90]
    around = [scale.point(n, high) for n, _, high in known]
    around += [scale.point(n, low) for n, low, _ in known[::-1]]
    clocks = [datetime.fromisoformat(hour.hour).astimezone(zone) for hour in hours]
    step = WIDTH / len(hours)
    return TrafficChart(
        scale.top,
        scale.line([hour.rate for hour in hours]),
        scale.line([hour.p50 for hour in hours]),
        f"M{'L'.join(around)}Z" if around else "",
        "".join(f"M{scale.point(a, rate)}L{scale.point(b, rate)}" for a, b, rate in shown),
        [(n * step, f"{at:%H:%M}") for n, at in enumerate(clocks) if at.hour % 12 == 0],
    )


@dataclass(frozen=True, slots=True)
class GpuCharts:
    history: GpuHistory
    end: Millis
    use: str
    memory: str
    top_mib: int


def gpu_charts(history: GpuHistory) -> GpuCharts:
    count = max(history.intervals) + 1
    intervals = [history.intervals.get(number, Readings()) for number in range(count)]
    top_mib = max(history.gpu_memory_mib, history.total.peak_memory_mib or 0)
    return GpuCharts(
        history,
        history.start + count * history.step,
        _Scale(count, 100).line([each.percent for each in intervals]),
        _Scale(count, top_mib).line([each.peak_memory_mib for each in intervals]),
        top_mib,
    )
