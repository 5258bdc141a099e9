"""The patterns of `match`, spelled out so that each test sees what eager would, and is guarded.

A pattern is a tuple of its `ast` class's name and its fields. An expression in it is a function.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from autodiff.capture.faults import acts_for_user
from autodiff.capture.objects import containers, operators

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_SEQUENCE, _MAPPING, _MATCHES_SELF = 1 << 5, 1 << 6, 1 << 22  # Among a type's flags.
_ABSENT = object()


class Match:
    """One attempt, and the names that it `found`."""

    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        self.found: dict[str | None, Any] = {}

    def holds(self, item: Any, pattern: Any) -> Any:
        """A bool, or a symbolic one if only the run can tell."""
        capture = self.capture
        match pattern:
            case "MatchValue", value:
                return capture.truth(operators.binary(capture, "Eq", item, value()))
            case "MatchSingleton", value:
                return capture.truth(operators.binary(capture, "Is", item, value))
            case "MatchAs", inner, name:
                self.found[name] = item
                return inner is None or self.holds(item, inner)
            case "MatchStar", name:
                self.found[name] = item
                return True
            case "MatchOr", options:
                return self._any(item, options)
        kind, *fields = pattern
        parts = getattr(self, f"_parts_of_{kind[5:].lower()}")(capture.concrete(item), *fields)
        return parts is not None and self._all(parts)

    def _any(self, item: Any, options: Any) -> Any:
        result: Any = False
        for option in options:
            if (holds := self.holds(item, option)) is True:
                return True
            if self.found.keys() - {None} and holds:  # Which one holds decides what is bound.
                return True
            result = result | holds
        return result

    def _all(self, parts: Iterable[tuple[Any, Any]]) -> Any:
        result: Any = True
        for item, pattern in parts:
            if item is _ABSENT or (holds := self.holds(item, pattern)) is False:
                return False
            result = result & holds
        return result

    def _parts_of_sequence(self, item: Any, patterns: Any) -> Any:
        capture, count = self.capture, len(patterns)
        if not capture.visible_type(item).__flags__ & _SEQUENCE:
            return None
        length = operators.length(capture, item)
        star = next((at for at, part in enumerate(patterns) if part[0] == "MatchStar"), None)
        if length != count if star is None else length < count - 1:
            return None
        items, keys = capture.call(list, item), list[Any](range(count))
        if star is not None:
            after = star + 1 - count
            keys[star:] = slice(star, after or None), *range(after, 0)
        return zip((capture.item(items, key) for key in keys), patterns, strict=True)

    def _parts_of_mapping(self, item: Any, keys: Any, patterns: Any, rest: str | None) -> Any:
        capture = self.capture
        if not capture.visible_type(item).__flags__ & _MAPPING:
            return None
        keys = [capture.key(key()) for key in keys]
        if rest is not None:
            pairs = containers.as_dict(capture, item).items()
            self.found[rest] = {key: value for key, value in pairs if key not in keys}
        values = (capture.call(capture.attribute(item, "get"), key, _ABSENT) for key in keys)
        return zip(values, patterns, strict=True)

    @acts_for_user
    def _parts_of_class(self, item: Any, cls: Any, patterns: Any, names: Any, named: Any) -> Any:
        capture, cls = self.capture, cls()
        if not isinstance(cls, type):
            raise TypeError("called match pattern must be a type")
        if not capture.call(isinstance, item, cls):
            return None
        own = (None,) * bool(cls.__flags__ & _MATCHES_SELF)
        fields = capture.call(getattr, cls, "__match_args__", own) if patterns else ()
        names = (*fields[: len(patterns)], *names)
        if len(set(names)) < len(patterns) + len(named):
            raise TypeError(f"{cls.__name__}() is given too many sub-patterns")
        values = [capture.call(getattr, item, name, _ABSENT) if name else item for name in names]
        return zip(values, (*patterns, *named), strict=True)
