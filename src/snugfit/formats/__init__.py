"""File formats of models and adapters, each with its reader beside its writer."""
