"""A model whose files are not laid out as transformers' are, such as GGUF."""

from snugfit.formats.huggingface.matching import Matched
from snugfit.hub.model_files import ModelFiles
from snugfit.modeling.skeleton import Model
from snugfit.spec.anatomy import Anatomy


class OwnLayout(ModelFiles):
    """Its `folder` has the config and the tokenizer as transformers reads them, and its weights are elsewhere."""

    def match(self, skeleton: Model, anatomy: Anatomy) -> Matched:
        """Finds each of the model's tensors, or raises. Their values can be read if the weights had been fetched."""
        raise NotImplementedError
