"""A model's or a dataset's files, in a folder or on the Hugging Face Hub."""
