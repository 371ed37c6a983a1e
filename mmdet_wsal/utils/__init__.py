"""Helpers that depend on no other subpackage: errors, limits, atomic writes, parallel maps, boxes and text."""
