"""Files: tensors read by byte range, users' text, and atomic writes."""
