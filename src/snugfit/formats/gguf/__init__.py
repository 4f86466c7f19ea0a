"""What llama.cpp needs to know about a model: its family and its vocabulary."""
