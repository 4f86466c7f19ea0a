"""Frozen data that the other folders exchange. No torch."""
