"""Turns a checkpoint into a store."""
