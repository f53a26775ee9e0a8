"""Timings and memory as ratios and differences within one run, so that they mean the same on a busy machine."""

import statistics
import time
from collections.abc import Callable

import torch

DEVICE = (torch.accelerator.is_available() and torch.accelerator.current_accelerator()) or torch.device("cpu")


def now() -> float:
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(function: Callable[[], object]) -> float:
    start = now()
    function()
    return now() - start


def ratio(function: Callable[[], object], baseline: Callable[[], object], repeats: int) -> float:
    """The median, over pairs of back-to-back calls after a warm-up, of one's time over the other's."""
    function(), baseline()
    return statistics.median(seconds(function) / seconds(baseline) for _ in range(repeats))


def peak_bytes(function: Callable[[], object]) -> int:
    """The most tensor memory that is held at once during a call, beyond what was held before."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        function()
    events = profile.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
