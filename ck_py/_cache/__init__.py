"""Builds the native parts on demand, and keeps them on disk."""

from .flavor import Flavor
from .store import find_instance, find_library, obtain

__all__ = ["Flavor", "find_instance", "find_library", "obtain"]
