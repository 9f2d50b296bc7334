"""Tells which writes of different runs are the same effect, by their method and path alone."""

from collections.abc import Sequence

import attrs

NAME = "{name}"  # stands for the name of the case
ANY = "*"  # stands for a part of a path that differs from run to run


@attrs.frozen
class Route:
    """A method and a path, cut at its slashes."""

    method: str
    parts: tuple[str, ...]

    @classmethod
    def of(cls, method: str, path: str, name: str) -> "Route":
        return cls(method, tuple(path.replace(name, NAME).split("/")))

    def __str__(self) -> str:
        return f"{self.method} {'/'.join(self.parts)}"

    def has_shape_of(self, other: "Route") -> bool:
        return self.method == other.method and len(self.parts) == len(other.parts)

    def differences(self, other: "Route") -> int:
        return sum(ours != theirs for ours, theirs in zip(self.parts, other.parts, strict=True))

    def joined_with(self, other: "Route") -> "Route":
        pairs = zip(self.parts, other.parts, strict=True)
        return Route(self.method, tuple(ours if ours == theirs else ANY for ours, theirs in pairs))

    def covers(self, other: "Route") -> bool:
        """A part that holds the case's name differs from run to run too, so it covers any."""
        return self.has_shape_of(other) and all(
            ours in (theirs, ANY) or NAME in ours
            for ours, theirs in zip(self.parts, other.parts, strict=True)
        )


class Effects:
    """The routes of two clean runs, with `*` wherever the two differ."""

    def __init__(self, first: Sequence[Route] = (), second: Sequence[Route] = ()) -> None:
        self._known = dict.fromkeys(route for route in first if route in second)
        unpaired = [route for route in second if route not in self._known]
        for route in [route for route in first if route not in self._known]:
            if alike := [other for other in unpaired if route.has_shape_of(other)]:
                partner = min(alike, key=route.differences)
                unpaired.remove(partner)
                self._known[route.joined_with(partner)] = None

    def __len__(self) -> int:
        return len(self._known)

    def of(self, route: Route) -> Route:
        """The closest known route that covers this one, or else the route itself."""
        if route in self._known:
            return route
        covering = (known for known in self._known if known.covers(route))
        return min(covering, key=lambda known: _distance(known, route), default=route)


def _distance(known: Route, route: Route) -> tuple[int, int]:
    """A route that fits with its `*` parts alone is closer than one that differs in a name."""
    return known.differences(route) - known.parts.count(ANY), known.parts.count(ANY)
