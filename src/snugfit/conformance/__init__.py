"""`snugfit devices --check`: whether each device computes, copies and trains rightly, and how fast."""
