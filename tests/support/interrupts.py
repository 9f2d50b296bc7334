"""Raises into code at each point where CPython could run a signal handler."""

import itertools
import sys

SWALLOWED = "the code caught the exception and went on"


def raise_at_point(number, error, work, spared=()):
    """Run `work`, and raise `error` at its point with this number, counted from 1.

    A point is the start of a function, or the return of a C function. Points in the file that
    defines the calling test do not count. Gives the exception that came out, or `SWALLOWED`, or
    None if the work has fewer points. Nor do points in the modules that `spared` names.
    """
    points, skipped = itertools.count(1), (__file__, sys._getframe(1).f_code.co_filename)
    skipped += tuple(sys.modules[name].__file__ for name in spared)

    def profile(frame, event, argument):
        is_point = event in ("call", "c_return") and frame.f_code.co_filename not in skipped
        if is_point and next(points) == number:
            raise error

    try:
        sys.setprofile(profile)
        work()
    except BaseException as came_out:
        return came_out
    finally:
        sys.setprofile(None)
    return None if next(points) <= number else SWALLOWED
