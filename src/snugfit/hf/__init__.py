"""Everything that touches transformers or the Hub."""
