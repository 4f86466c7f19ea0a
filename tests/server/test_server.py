"""The official client and plain HTTP, against a real server process."""

import base64
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from image_models import conversation, picture, save_image_model, stock_answer
from servers import serving
from starlette.datastructures import Headers
from tiny import HERMES, save_tiny, tool

import snugfit
from snugfit.server.gate import Gate
from snugfit.spec.serving import Serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions

CHAT, COMPLETIONS, RUNNING = "/v1/chat/completions", "/v1/completions", "snugfit_running_sequences"
CONTEXT, ORIGIN = 32_768, "http://localhost:3000"
HELLO = [{"role": "user", "content": "héllo"}]
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 12, "extra_body": {"ignore_eos": True}}
ENDLESS = {"prompt": "a", "ignore_eos": True, "stream": True}
NO_SPACE = dict.fromkeys(("199", "200", "222"), -100)  # a random model would wander in it


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("served"), max_position_embeddings=CONTEXT)
    (folder / "chat_template.jinja").write_text(HERMES + "{% if reasoning_effort is defined %}<think>{% endif %}")
    return folder


@pytest.fixture
def server(model):
    with serving(model, "--batch", 2, "--queue", 6, "--context", CONTEXT, "--allow-origin", ORIGIN) as started:
        yield started


@pytest.fixture(scope="module")
def engine(model):
    return snugfit.Engine(model)


def check_chat(server, engine):
    client, expected = server.client(), engine.chat(HELLO, temperature=0, max_new_tokens=12, ignore_eos=True)
    whole = client.chat.completions.create(messages=HELLO, **GREEDY)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "length")
    stream = client.chat.completions.create(
        messages=HELLO, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    *chunks, last = stream
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], expected.prompt_tokens, 12)
    assert last.usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1


def test_a_servers_whole_life(server, engine, model):
    """One test, since a server takes seconds to start. It ends with the server's drain."""
    check_chat(server, engine)
    client = server.client()
    assert [(each.id, each.max_model_len) for each in client.models.list()] == [(f"./{model.name}", CONTEXT)]

    options = {"max_new_tokens": 12, "ignore_eos": True, "temperature": 1, "frequency_penalty": 1}
    expected = [engine.chat(HELLO, seed=seed, logprobs=2, **options) for seed in (5, 6, 7)]
    asked = GREEDY | {"temperature": 1, "seed": 5, "n": 3, "frequency_penalty": 1, "logprobs": True, "top_logprobs": 2}
    with client.chat.completions.stream(messages=HELLO, **asked) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for found in (client.chat.completions.create(messages=HELLO, **asked), streamed):
        assert [choice.message.content for choice in found.choices] == [each.text for each in expected]
        entries = found.choices[2].logprobs.content
        assert [each.logprob for each in entries] == pytest.approx([each.logprob for each in expected[2].logprobs])
        assert {len(each.top_logprobs) for each in entries} == {2}

    texts = [engine.chat(p, raw=True, temperature=0, max_new_tokens=12, ignore_eos=True).text for p in ("a<s>", [7, 8])]
    found = client.completions.create(prompt=[[66, 0], [7, 8]], logprobs=1, **GREEDY)
    assert ([each.text for each in found.choices], found.usage.prompt_tokens) == (texts, 4)
    assert len(found.choices[0].logprobs.tokens) == 12
    stop = next(letter for letter in texts[0][2:] if letter.isascii())
    chunks = list(client.completions.create(prompt="a<s>", stream=True, stop=stop, **GREEDY))
    assert "".join(each.choices[0].text for each in chunks) == texts[0].partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"

    spelled = client.chat.completions.create(messages=[{"role": "user", "content": "h</s>o"}], **GREEDY)
    assert spelled.usage.prompt_tokens == expected[0].prompt_tokens  # six bytes, like the other
    thought = client.chat.completions.create(messages=HELLO, reasoning_effort="low", **GREEDY).choices[0].message
    assert (thought.content, thought.reasoning) == ("", thought.reasoning_content)
    assert thought.reasoning

    check_tools_and_schemas(client, engine)
    check_refusals(server)
    check_load(server, engine)


def check_tools_and_schemas(client, engine):
    tools, plain = (
        [tool("add", {"n": {"enum": [1, 2]}}, ["n"]), tool("wait", {})],
        {"model": "m", "logit_bias": NO_SPACE},
    )
    asked = plain | {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "add"}}, "seed": 0}
    asked["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
    with client.chat.completions.stream(messages=HELLO, **asked) as stream:
        streamed = stream.get_final_completion()
    for found in (streamed, client.chat.completions.create(messages=HELLO, **asked)):
        (call,) = (message := found.choices[0].message).tool_calls
        assert (found.choices[0].finish_reason, call.function.name) == ("tool_calls", "add")
        assert json.loads(call.function.arguments) in ({"n": 1}, {"n": 2})
    messages = [*HELLO, message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "3"}]
    after = client.chat.completions.create(messages=messages, tools=tools, **GREEDY)
    written = f'<tool_call>{{"name": "add", "arguments": {call.function.arguments}}}</tool_call>'
    prompt = f"add wait <s>user:héllo</s><s>assistant:{written}</s><s>tool:3</s><s>assistant:"
    assert after.usage.prompt_tokens == len(engine.tokenizer(prompt).input_ids)

    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    plain |= {"messages": HELLO, "reasoning_effort": "none", "max_tokens": 200}
    form = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}}
    jsonschema.validate(
        json.loads(client.chat.completions.create(response_format=form, **plain).choices[0].message.content), schema
    )
    form["json_schema"] = {"name": "a", "strict": False, "schema": {"const": [1], "uniqueItems": True}}
    empty = {"messages": [*HELLO, {"role": "assistant", "content": None}, *HELLO], "max_tokens": -1}
    found = client.chat.completions.create(response_format=form, logprobs=True, top_logprobs=20, **plain | empty)
    assert json.loads(found.choices[0].message.content) == [1]
    plain["logit_bias"] = NO_SPACE | {"94": 100}  # which is }
    assert (
        client.chat.completions.create(response_format={"type": "json_object"}, **plain).choices[0].message.content
        == "{}"
    )


BAD_FIELDS = [
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": -1}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"n": 0}, "n"),
    ({"stop": [1]}, "stop"),
    ({"logit_bias": {"x": 1}}, "logit_bias"),
    ({"logit_bias": {"999": 1}}, "logit_bias"),
    ({"mirostat": 2}, "mirostat"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"chat_template_kwargs": {"chat_template": "a"}}, "chat_template_kwargs.chat_template"),
    ({"messages": []}, "messages"),
    ({"messages": [1, 2]}, "messages"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}, "messages"),
    ({"response_format": {"type": "xml"}}, "response_format"),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}, "stream": True},
        "response_format",
    ),
    ({"logprobs": True, "top_logprobs": 20, "max_tokens": 30_000}, "max_tokens"),
]


def check_refusals(server):
    def error(*arguments, **headers):
        status, text, _ = server.fetch(*arguments, **headers)
        assert json.loads(text)["error"].keys() == {"message", "type", "param", "code"}
        return status, json.loads(text)["error"]["param"]

    for fields, param in BAD_FIELDS:
        assert error(CHAT, {"messages": HELLO} | fields) == (400, param), fields
    bodies = b"{", b"[]", b"\xff", b'{"seed": NaN}', b"[" * 100_000, b'{"a": [%b1]}' % (b"1," * 200_000), b"1" * 9000
    assert {error(CHAT, body) for body in bodies} == {(400, None)}
    assert error(CHAT, b" " * 2_000_000)[0] == error(CHAT, iter([b" " * 100_000] * 20))[0] == 413
    assert error(CHAT, {"messages": HELLO}, content_type="text/plain")[0] == 415
    assert [error(path)[0] for path in ("/v1/other", CHAT, "/v1/models/other")] == [404, 405, 404]
    assert [error(path, authorization="Bearer secreT")[0] for path in ("/v1/models", "/metrics")] == [401, 401]
    assert server.fetch("/health", authorization="")[0] == 200
    assert error("/health", host="rebound.example")[0] == error("/health", origin="http://page.example")[0] == 403
    status, _, headers = server.fetch(CHAT, method="OPTIONS", origin=ORIGIN, access_control_request_method="POST")
    assert (status, headers["access-control-allow-origin"]) == (200, ORIGIN)
    with pytest.raises(openai.BadRequestError, match="maximum context length") as refusal:
        server.client().completions.create(model="m", prompt="a" * CONTEXT, stream=True)
    assert refusal.value.code == "context_length_exceeded"


def check_load(server, engine):
    """Neighbours, a full queue, and clients that leave."""
    prompts = [f"{n} " * n for n in range(1, 17)]
    with ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda p: server.client().completions.create(prompt=p, **GREEDY).choices[0].text, prompts)
    expected = engine.generate(prompts, raw=True, temperature=0, max_new_tokens=12, ignore_eos=True)
    assert list(found) == [each.text for each in expected]

    before = server.metric("snugfit_generated_tokens_total")
    connections = [server.send(COMPLETIONS, ENDLESS | {"stream": bool(index % 2)}) for index in range(8)]
    server.wait_for("snugfit_waiting_requests", 6)
    with pytest.raises(openai.RateLimitError):
        server.client().completions.create(model="m", prompt="a")
    for connection in connections:
        connection.close()
    server.wait_for("snugfit_waiting_requests", 0)
    with server.client().completions.create(model="m", prompt="a", stream=True, extra_body=ENDLESS) as stream:
        next(stream)
    server.wait_for(RUNNING, 0)
    assert server.metric("snugfit_generated_tokens_total") - before < CONTEXT - 1  # so none ran to its end
    assert server.metric('snugfit_memory_bytes{device="cpu",kind="peak"}') <= server.plan["devices"][0]["peak_bytes"]

    with server.client().completions.create(prompt="a", stream=True, **GREEDY | {"max_tokens": 1000}) as stream:
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert [each.choices[0].finish_reason for each in stream][-1] == "length"
    assert server.process.wait(60) == 0


@pytest.mark.full
@pytest.mark.parametrize("options", [("--tp", 2), ("--pp", 2), ("--lookup",)], ids=str)
def test_ranks_and_draft_tokens_serve_the_same_answers(model, engine, options):
    with serving(model, "--context", 256, *options) as server:
        check_chat(server, engine)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("bound", "key", "host", "allowed"),
    [
        ("127.0.0.1", None, "localhost:8000", True),
        ("127.0.0.1", None, "[::1]:8000", True),
        ("127.0.0.1", None, "Proxy.example", True),
        ("127.0.0.1", "k", "localhost.example", False),
        ("127.0.0.1", None, "127.0.0.1.example", False),
        ("127.0.0.1", None, "", False),
        ("0.0.0.0", None, "192.0.2.1:8000", True),
        ("0.0.0.0", None, "rebound.example", False),
        ("0.0.0.0", "k", "any.example", True),
    ],
)
def test_which_hosts_are_its_own(bound, key, host, allowed):
    gate = Gate(None, Serving(bound, 0, key, not key, ("proxy.example",), (), 1))
    assert (gate._refusal(Headers({"host": host}), "/health") is None) == allowed


def test_it_does_not_start_unsafely_or_on_a_port_in_use(cli, llama):
    assert "--api-key" in cli("serve", llama, "--host", "0.0.0.0").err
    assert "not empty" in cli("serve", llama, "--api-key", "").err
    assert "not an origin" in cli("serve", llama, "--allow-origin", "*").err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("serve", llama, "--port", taken.getsockname()[1])
    assert (result.code, "Cannot listen" in result.err) == (2, True)


def test_an_image_is_a_data_url_and_never_a_path(tmp_path):
    model, processor = save_image_model(tmp_path, "qwen3_vl")
    (image := picture(0)).save(path := tmp_path / "picture.png")
    tokens = stock_answer(model, processor, conversation([image, "Hi"]), 12)[0]

    def ask(url, text="Hi"):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
        return client.chat.completions.create(messages=[{"role": "user", "content": parts}], **GREEDY)

    with serving(tmp_path, "--batch", 2) as server:
        client, url = (
            server.client(),
            f"data:image/png;base64,{base64.b64encode(path.read_bytes() + bytes(2**21)).decode()}",
        )
        assert ask(url).choices[0].message.content == processor.tokenizer.decode(tokens)
        for other in (str(path), path.as_uri(), f"{server.url}/health"):
            with pytest.raises(openai.BadRequestError, match="must be a data URL"):
                ask(other)
        with pytest.raises(openai.APIStatusError, match="Apart from images"):
            ask(url, "x" * 2**21)
