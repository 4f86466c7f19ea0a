"""A forecast of how long quantizing takes on the host, and the notice that gives it."""

from snugfit.planner.memory import sensitivity_positions
from snugfit.spec.anatomy import Anatomy, Param
from snugfit.spec.hardware import Speeds
from snugfit.spec.settings import GPTQ_PANEL_COLS, SENSITIVITY_WINDOW, SENSITIVITY_WINDOWS, Recipe

BRIEF_SECONDS, LONG_SECONDS = 5, 600  # under the first nothing is said, and over the second the quick way is named
QUICK = Recipe("rtn")
CORE_PRODUCTS_PER_SECOND = 40e9  # of a typical core, in float32
INT16_GAIN = 1.75  # of the AVX2 kernel's products over that
# Costs, in float32 products. They were fitted with AVX2, and benchmarks/quantizing.py checks the default method's.
SOLVING = {"rtn": 500, "hqq": 1800, "default": 2100, "best": 2100}  # for each weight
GPTQ_PANEL_PRODUCTS = 1.0  # of `best`, for each weight and each column of its panel
FACTORING = 0.7  # for each column of a matrix or an expert, times the square of its panel's columns
GRAM_SHARE = 0.45  # of the inputs' covariance that is computed: it is symmetric, and some matrices share theirs
CORRECTING = 1.0, 1.5  # the passes through the quantized model, as shares of the shared and serial work of the first
FETCHING = 30  # for each weight in each pass
NOISE = 150  # for each weight, once, to measure sensitivity
BETWEEN = 140  # for each value that goes into or comes out of a product, on one thread
CALL = 20e6  # for each product's Python, on one thread
PASS_TOKENS = {False: 256, True: 768}  # in a typical batch of windows: of a dense model, of a mixture
SERIAL_SHARE = 0.05  # of the work that threads share


def quantize_seconds(anatomy: Anatomy, recipe: Recipe, mixed: bool, speeds: Speeds, threads: int, int16: bool) -> float:
    """With the checkpoint in the page cache. `int16` says that the kernel for AVX2 does calibration's products."""
    core = speeds.training.get("float32", threads * CORE_PRODUCTS_PER_SECOND) / threads
    gain = INT16_GAIN if int16 else speeds.training.get(anatomy.dtype, threads * core) / threads / core
    shared = serial = 0.0
    for param in anatomy.matrices:
        shared += param.count * SOLVING[recipe.method]
        if recipe.calibrated and param.role == "linear":
            tokens = recipe.window_count * recipe.window_tokens(anatomy.max_context)
            own = _passes(anatomy, param, tokens, tokens / PASS_TOKENS[bool(anatomy.active_experts)], gain)
            shared, serial = shared + own[0], serial + own[1]
            if recipe.method == "best":
                panel, stacked = min(param.cols, GPTQ_PANEL_COLS), param.cols * (param.experts or 1)
                gram = GRAM_SHARE * tokens * (anatomy.active_experts if param.experts else 1) * param.cols / gain
                shared += (gram + GPTQ_PANEL_PRODUCTS * param.count + FACTORING * stacked * panel) * panel
                shared, serial = shared + CORRECTING[0] * own[0], serial + CORRECTING[1] * own[1]
        if mixed and param.role != "embedding":
            length = sensitivity_positions(anatomy.vocab_size) if param.role == "head" else SENSITIVITY_WINDOW
            own = _passes(anatomy, param, 2 * SENSITIVITY_WINDOWS * length, SENSITIVITY_WINDOWS, gain)
            shared, serial = shared + own[0] + NOISE * param.count, serial + 2 * own[1]
    return (serial + shared * (SERIAL_SHARE + (1 - SERIAL_SHARE) / threads)) / core


def _passes(anatomy: Anatomy, param: Param, tokens: int, passes: float, gain: float) -> tuple[float, float]:
    """The cost of running `tokens` through a matrix: what the threads share, and what one of them does."""
    products = tokens * param.count * anatomy.bytes_per_token(param) / param.nbytes
    between = BETWEEN * products * (1 / param.rows + 1 / param.cols)
    return products / gain + passes * FETCHING * param.count, between + passes * CALL * (param.experts or 1)


def notice(seconds: float, quick_options: str, quick_seconds: float) -> str | None:
    if seconds < BRIEF_SECONDS:
        return None
    line = f"Quantizing will take about {format_duration(seconds)}."
    if seconds <= LONG_SECONDS or quick_seconds > seconds / 2:
        return line
    return f"{line} {quick_options} would take about {format_duration(quick_seconds)}, at a cost in quality."


def format_duration(seconds: float) -> str:
    """As coarse as a forecast deserves."""
    if seconds < 88:
        return f"{max(round(seconds / 5), 1) * 5} seconds"
    if seconds < 6000:
        step = 1 if seconds < 1200 else 5
        return f"{max(round(seconds / 60 / step) * step, 2)} minutes"
    return f"{round(seconds / 1800) / 2:g} hours"
