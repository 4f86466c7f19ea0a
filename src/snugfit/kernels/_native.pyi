def instruction_sets() -> list[str]: ...
def matmul(
    instruction_set: str,
    call: tuple[int, int, int, int, int, int, int],
    weight: tuple[int, int, int, int, int, int, int, int, bool],
    /,
) -> None: ...
