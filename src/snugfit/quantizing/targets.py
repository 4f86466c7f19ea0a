"""Which matrices an export target (GGUF or vLLM) can hold quantized, and at what group sizes."""

from dataclasses import replace

from snugfit.formats.huggingface.naming import published_names
from snugfit.modeling.source import Source
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.errors import InputError
from snugfit.spec.scheme import CHUNK_COLS, WHOLE_ROW
from snugfit.spec.settings import AFFINE, Recipe
from snugfit.spec.targets import GGUF, Target


def restrict(source: Source, target: Target) -> Anatomy:
    """The source's anatomy, in which the matrices that the target cannot hold are dense tensors."""
    anatomy = source.anatomy
    reasons = {param.name: _obstacle(param, anatomy, target) for param in anatomy.matrices}
    stacks = [p for p in anatomy.params if p.experts and (p.is_matrix or p.name.endswith("_proj"))]
    if stacks and target.format != GGUF:
        names = published_names(source.skeleton(), anatomy.params)
        if odd := [p.name for p in stacks if reasons.get(p.name, True) or names[p.name][0].rows is None]:
            raise InputError(f"{target.name} cannot hold {odd[0]} as a linear layer for each expert. Export it as hf.")
    if all(reasons.values()):
        first = next((f": {p.name} is {reasons[p.name]}" for p in anatomy.matrices), "")
        raise InputError(f"{target.name} can hold no matrix of {source.name} quantized{first}. Export it as hf.")
    params = (
        replace(param, role="dense", transposed=False, reason=reasons[param.name]) if reasons.get(param.name) else param
        for param in anatomy.params
    )
    return replace(anatomy, params=tuple(params))


def _obstacle(param: Param, anatomy: Anatomy, target: Target) -> str:
    if any(target.group_sizes) and param.cols % CHUNK_COLS:
        return f"of a width that no group of {target.name}'s divides"
    if target.format == GGUF:
        return ""
    if param.role != "linear":
        return f"an embedding or head, which {target.name} runs dense"
    if param.transposed or not (param.experts or param.name in anatomy.linears):
        return "not in a plain linear layer"
    return ""


def group_sizes_for(anatomy: Anatomy, target: Target) -> list[int]:
    """The group sizes that divide every matrix of a restricted anatomy, since a target allows no partial group."""
    # Only one of vLLM's kernels takes experts with one group for each row, and it does not run everywhere.
    grouped = any(target.group_sizes) and any(param.experts for param in anatomy.matrices)
    sizes = (size for size in target.group_sizes if size or not grouped)
    return [size for size in sizes if not any(p.cols % (size or 1) for p in anatomy.matrices)]


def recipe_for(source: Source, target: Target | None, recipe: Recipe, group_size: int | None) -> Recipe:
    """With no `group_size`, takes the target's first choice that fits the model."""
    if target is None:
        return replace(recipe, group_size=Recipe.group_size if group_size is None else group_size)
    anatomy = restrict(source, target)
    sizes = group_sizes_for(anatomy, target)
    if group_size == WHOLE_ROW and group_size not in sizes:
        raise InputError(f"{target.name} cannot run experts with one group for each row. Use --group-size {sizes[0]}.")
    if group_size is not None and group_size not in sizes:
        odd = next(param for param in anatomy.matrices if param.cols % group_size)
        raise InputError(
            f"{target.name} needs whole groups, but {odd.name} has {odd.cols} inputs. Use --group-size {sizes[0]}."
        )
    return Recipe(recipe.method, sizes[0] if group_size is None else group_size, AFFINE)
