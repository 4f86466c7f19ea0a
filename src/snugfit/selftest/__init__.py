"""`snugfit devices --check`: whether each device computes, copies and trains correctly, and how fast."""
