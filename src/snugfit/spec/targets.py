"""Export targets (GGUF, vLLM), and the schemes that each holds exactly. docs/export.md has the sources."""

from dataclasses import dataclass

from snugfit.spec.checks import check_choice
from snugfit.spec.errors import InputError
from snugfit.spec.gguf_types import MIXES, TYPES
from snugfit.spec.scheme import WHOLE_ROW, Scheme, Symmetry

HF, GGUF, COMPRESSED = FORMATS = ("hf", "gguf", "compressed-tensors")


@dataclass(frozen=True)
class Target:
    name: str
    format: str
    widths: tuple[int, ...]  # the first is the default
    group_sizes: tuple[int, ...]  # likewise
    int8_activations: bool = False

    @property
    def is_mix(self) -> bool:
        """Whether it is one of llama.cpp's mixes of types, which sets every matrix's scheme."""
        return self.name in MIXES

    def scheme(self, bits: int, group_size: int, experts: bool) -> Scheme:
        """For a model with or without stacks of `experts`."""
        if self.format == GGUF:
            return Scheme(bits, group_size, symmetry="signed")
        # vLLM's Marlin kernel takes zero-points only at 4 bits, and transformers drops those of experts.
        symmetry: Symmetry = "none" if bits == 4 and not experts else "strict"
        return Scheme(bits, group_size, symmetry=symmetry, short_scales=True)

    def check_bits(self, bits: int) -> None:
        self._check("--bits", bits, self.widths)

    def check_options(self, bits: int | None, method: str, group_size: int | None, layout: str | None) -> None:
        """Checks the options of `quantize`. No `bits` means mixed precision."""
        if layout == "compact":
            raise InputError(f"{self.name} cannot hold the compact layout. Leave out --layout.")
        if method == "hqq":
            raise InputError(f"{self.name} cannot hold the hqq method's zero-points. Choose default, best or rtn.")
        if self.is_mix and (method == "rtn" or bits is None or group_size is not None):
            raise InputError(f"{self.name} sets its own widths and groups, and takes --method default or best.")
        if bits is not None:
            self.check_bits(bits)
        elif self.format != GGUF:
            raise InputError(f"{self.name} takes one width for all layers. Give --bits in place of --size.")
        if group_size is not None:
            self._check("--group-size", group_size, self.group_sizes)

    def _check(self, option: str, value: int, choices: tuple[int, ...]) -> None:
        if value not in choices:
            raise InputError(f"{self.name} cannot hold {option} {value}. It takes {' or '.join(map(str, choices))}.")


TARGETS = {
    target.name: target
    for target in (
        Target("gguf", GGUF, (4, 5, 8), (32,)),
        Target("vllm", COMPRESSED, (4, 8), (64, 32, 128, WHOLE_ROW)),
        Target("vllm-ascend", COMPRESSED, (8,), (WHOLE_ROW,), int8_activations=True),
        *(Target(mix, GGUF, (TYPES[usual].bits,), (32,)) for mix, usual in MIXES.items()),
    )
}


def parse_target(name: str | None) -> Target | None:
    if name is None:
        return None
    name = name.upper() if isinstance(name, str) and name.upper() in MIXES else name
    check_choice("target", name, tuple(TARGETS))
    return TARGETS[name]


def parse_type(name: str | None) -> Target | None:
    if name is None:
        return None
    check_choice("type", str(name).upper(), tuple(MIXES))
    return TARGETS[name.upper()]
