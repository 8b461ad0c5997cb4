"""Ops that reduce segments: runs of elements, or the elements that an index sends to one place."""
