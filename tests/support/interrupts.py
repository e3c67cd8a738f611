"""Ctrl-C at a chosen point. Python takes a signal as a function starts, or a C function returns."""

import sys
from contextlib import contextmanager


class Points:
    passed = 0
    was_hit = False


@contextmanager
def interrupt_at(nth):
    """Raise KeyboardInterrupt at the block's nth such point, and catch it. With 0, only count."""
    points = Points()

    def profile(frame, event, _):
        if event in ("call", "c_return") and is_inside(frame):
            points.passed += 1
            if points.passed == nth:
                points.was_hit = True
                raise KeyboardInterrupt

    def is_inside(frame):
        while frame and not frame.f_globals.get("__name__", "").startswith("npu_strategy"):
            frame = frame.f_back
        return frame is not None

    sys.setprofile(profile)
    try:
        yield points
    except KeyboardInterrupt:
        assert points.was_hit
    finally:
        sys.setprofile(None)
