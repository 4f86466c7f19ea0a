"""Images as a text model's input: decoding them, and the tower that gives their embeddings."""
