"""Matrix products from packed weights."""
