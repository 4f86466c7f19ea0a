"""Pure functions from hardware, anatomy and workload to a plan. No torch."""
