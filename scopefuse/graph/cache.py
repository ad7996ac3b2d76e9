"""Typed caches whose lifetime is that of their owner, such as a run or a stage."""

from collections import defaultdict
from typing import Any


class CacheTable[K, V]:
    """Identifies one table of a `Cache`, and declares its key and value types. Create it at module level."""


class Cache:
    """`cache[TABLE]` is the dictionary of that table, which starts empty."""

    def __init__(self) -> None:
        self._tables: dict[object, dict[Any, Any]] = defaultdict(dict)

    def __getitem__[K, V](self, table: CacheTable[K, V]) -> dict[K, V]:
        return self._tables[table]

    def clear(self) -> None:
        self._tables.clear()
