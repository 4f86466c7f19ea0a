"""The snugfit command, one file per verb. Heavy imports wait until a verb runs."""
