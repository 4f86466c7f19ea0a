"""What the machine has, and control of its memory."""
