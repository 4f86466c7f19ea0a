"""Offloading and prefetch of weights, which may be on a device, in pinned memory or on disk."""
