"""Plans for this machine, and then assembles the model as the plan says."""
