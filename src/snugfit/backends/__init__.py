"""Kinds of device, one file for each, behind one interface. No other folder names a vendor."""
