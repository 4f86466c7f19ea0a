"""Images in the engine, against transformers' own `generate`."""

import base64
import io
import json
from functools import cache

import pytest
from checks import check_image_text
from image_models import conversation, picture, save_image_model, stock_answer
from PIL import Image
from transformers import AutoConfig

import snugfit
from snugfit import InputError
from snugfit.vision.pictures import open_picture

GREEDY = {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family):
        return (folder := tmp_path_factory.mktemp(family)), *save_image_model(folder, family)

    return save


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def check_answer(reply, model, processor, messages):
    tokens, logprobs = stock_answer(model, processor, messages, 5)
    assert reply.token_ids == tokens
    assert [each.logprob for each in reply.logprobs] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "family",
    ["idefics3", "qwen3_vl", *(pytest.param(f, marks=pytest.mark.full) for f in ("llava", "qwen2_5_vl", "qwen3_5"))],
)
@pytest.mark.parametrize("native", [True, False], ids=["native", "transformers"])
def test_answers_are_those_of_transformers(saved, family, native):
    folder, model, processor = saved(family)
    # Steps of 14 tokens cut through the images.
    engine = snugfit.Engine(folder, context=256, batch=2, forward_tokens=7, lookup=family != "qwen3_5")
    assert engine.plan.native
    if not native:
        engine.model.register_forward_hook(lambda *_: None)
    one = conversation(["What is in ", picture(0), "?"])
    two = conversation(["Look.", picture(1, 40, 100)], ["I see."], [picture(0), "And here?"])
    for messages, reply in zip((one, two), engine.generate([one, two], **GREEDY), strict=True):
        check_answer(reply, model, processor, messages)


def test_the_prefix_cache_tells_images_apart(saved):
    folder, model, processor = saved("qwen3_vl")
    engine = snugfit.Engine(folder, context=256)
    first, again, other = (engine.chat("Hi", image=picture(seed), **GREEDY) for seed in (0, 0, 1))
    assert (again.cached_tokens, again.token_ids) == (first.prompt_tokens - 1, first.token_ids)
    assert other.cached_tokens == len("_user:_")
    check_answer(other, model, processor, conversation([picture(1), "Hi"]))
    spelled = engine.chat("<|image_pad|>", image=picture(0), **GREEDY)
    assert spelled.prompt_tokens == first.prompt_tokens - len("Hi") + len("<|image_pad|>")


def test_run_takes_a_file_and_counts_the_tower(saved, tmp_path, cli):
    folder, model, processor = saved("idefics3")
    picture(0).save(path := tmp_path / "picture.png")
    options = "--prompt", "Hi", "--image", path, "--temperature", 0, "--max-new-tokens", 5, "--ignore-eos", "--json"
    found = json.loads(cli("run", folder, *options).out)
    assert found["token_ids"] == stock_answer(model, processor, conversation([picture(0), "Hi"]), 5)[0]
    assert found["plan"]["memory_bytes"]["vision"] > 0 == snugfit.plan(folder).memory.vision


def test_a_large_image_is_scaled_down_to_what_the_plan_has_room_for(saved):
    engine = snugfit.Engine(saved("qwen2_5_vl")[0], context=64)
    assert engine.chat("Hi", image=picture(0, 3000, 2000), **GREEDY).prompt_tokens < 64
    with pytest.raises(InputError, match="context"):
        engine.chat("Hi", image=[picture(seed) for seed in range(9)])


def test_a_model_that_cannot_read_images_says_why(llama, saved, tmp_path):
    folder = saved("llava")[0]
    stored = snugfit.quantize(folder, tmp_path / "stored", method="rtn").path
    causes = {llama: "not an image-text model", stored: "holds only a text model"}
    for engine, cause in [
        *((snugfit.Engine(m), c) for m, c in causes.items()),
        (snugfit.Engine(snugfit.load(folder)), "vision=True"),
    ]:
        with pytest.raises(InputError, match=cause):
            engine.chat("Hi", image=picture(0))


def test_files_as_people_save_them_give_the_same_pixels():
    plain, turned = picture(0), Image.Exif()
    turned[0x0112] = 6  # as a phone that is held upright records it
    clear, white = plain.convert("RGBA"), plain.copy()
    clear.putpixel((0, 0), (0, 0, 0, 0))
    white.putpixel((0, 0), (255, 255, 255))
    gray = plain.convert("L")
    pairs = [
        (encoded(plain.rotate(90, expand=True), exif=turned), plain),
        (f"data:image/png;base64,{base64.encodebytes(encoded(plain)).decode()}", plain),
        (encoded(clear), white),
        (encoded(gray.convert("I").point(lambda value: value * 257).convert("I;16")), gray.convert("RGB")),
    ]
    for given, expected in pairs:
        assert open_picture(given).decode(2**20).tobytes() == expected.tobytes()
    assert open_picture(encoded(Image.new("L", (8000, 6000)), "JPEG")).decode(2**24).size == (4000, 3000)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: "https://example.invalid/a.png", "does not fetch"),
        (lambda: "data:image/png;base64,???", "must be base64"),
        (lambda: b"%PDF", "not an image"),
        (lambda: encoded(picture(0))[:500], "damaged"),
        (lambda: encoded(Image.new("1", (5000, 5000))), "reads up to 16,777,216"),
    ],
)
def test_a_bad_image_is_refused_with_the_cause(given, message):
    with pytest.raises(InputError, match=message):
        open_picture(given()).decode(2**20)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "family", ["qwen3_vl_moe", "glm4v", "cohere2_vision", "kosmos-2.5", "minimax_m3_vl", "ovis2_5"]
)
def test_the_text_of_an_image_text_family_runs(family, tmp_path):
    assert check_image_text(family, tmp_path).weights_by_bits


@pytest.mark.parametrize(("family", "cause"), [("paligemma", "both directions"), ("unlimited_ocr", "prompt ends")])
def test_a_model_that_attends_to_its_prompt_specially_is_refused(family, cause, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=cause):
        snugfit.plan(tmp_path)
