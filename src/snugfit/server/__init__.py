"""`snugfit serve`: OpenAI's HTTP interface to the engine."""
