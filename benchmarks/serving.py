"""`snugfit serve`: beside the engine alone and llama-server, under schemas, and under a load that misbehaves."""

import argparse
import http.client
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import jsonschema
from harness import LARGE, MIB, SMALL, Scorecard, in_turns

import snugfit

CHAT, CLIENTS, TOKENS = "/v1/chat/completions", 8, 128
QUESTIONS = [json.loads(line)["prompt"] for line in Path(__file__).with_name("prompts.jsonl").read_text().splitlines()]
TEXT = Path(argparse.__file__).read_text()  # any text will do
GREEDY = {"temperature": 0, "ignore_eos": True}


def user(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]}


@contextmanager
def sent(port: int, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
        connection.request("POST" if data else "GET", path, data, {"content-type": "application/json"})
        with connection.getresponse() as response:
            yield response


def streamed(port: int, body: dict[str, Any], leave_after: int | None = None) -> tuple[str, list[float]]:
    """The text, and the seconds until each piece of it."""
    start, text, times = time.perf_counter(), "", []
    with sent(port, CHAT, body | {"stream": True}) as response:
        assert response.status == 200, response.read()
        for line in response:
            if line.startswith(b"data: {") and (piece := json.loads(line[6:])["choices"][0]["delta"].get("content")):
                text += piece
                times.append(time.perf_counter() - start)
                if len(times) == leave_after:
                    break
    return text, times


def metric(port: int, name: str) -> float:
    with sent(port, "/metrics") as response:
        return float(re.findall(rf"^{re.escape(name)} (\S+)$", response.read().decode(), re.MULTILINE)[0])


@contextmanager
def running(*line: object) -> Iterator[int]:
    """A server on a free port, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([*map(str, line), "--port", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), sent(port, "/health") as response:
                    if response.status == 200:
                        break
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def ours(model: str, *options: object) -> Any:
    return running(sys.executable, "-m", "snugfit", "serve", model, "--bits", 4, "--device", "cpu", *options)


def one_client(card: Scorecard, model: str) -> None:
    engine, name = snugfit.Engine(model, bits=4, device="cpu"), Path(model).name
    questions = iter(QUESTIONS * 2)

    def timed(answer: Any) -> float:
        question, start = next(questions), time.perf_counter()
        answer(question)
        return TOKENS / (time.perf_counter() - start)

    with ours(model, "--context", 2048, "--batch", 1) as port:
        served, alone = in_turns(
            lambda: timed(lambda text: streamed(port, user(f"1. {text}") | GREEDY | {"max_tokens": TOKENS})),
            lambda: timed(lambda text: engine.chat(f"2. {text}", max_new_tokens=TOKENS, **GREEDY)),
            rounds=5,
        )
        card.row(f"{name}, one client: tokens/s served, and of the engine", f"{served:.1f}", f"{alone:.1f}")
        card.target(f"{name}, one client / the engine", served / alone, least=0.95)
        text = engine.tokenizer.decode(engine.tokenizer(TEXT[:9000]).input_ids[:1470])
        first, again = (streamed(port, user(text) | GREEDY | {"max_tokens": 4})[1][0] for _ in range(2))
        card.row(f"{name}, 1,500 tokens: seconds to the first, at first and again", f"{first:.2f}", f"{again:.3f}")
        card.target(f"{name}, a repeated prompt's first token", again / first, most=0.1)


def many_clients(card: Scorecard, model: str, programs: Path) -> None:
    rounds = iter(range(100))

    def rate(port: int) -> float:
        """Each client streams one answer to a prompt that is new to the server."""
        number, start = next(rounds), time.perf_counter()
        bodies = [user(f"{number}. {text}") | GREEDY | {"max_tokens": TOKENS} for text in QUESTIONS[:CLIENTS]]
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda body: streamed(port, body), bodies))
        return CLIENTS * TOKENS / (time.perf_counter() - start)

    threads = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, ours(model, "--context", 512, "--batch", CLIENTS) as port:
        snugfit.export(model, dense := Path(folder, "dense.gguf"))
        subprocess.run(
            [programs / "llama-quantize", dense, packed := Path(folder, "q.gguf"), "Q4_0"],
            capture_output=True,
            check=True,
        )
        peer = programs / "llama-server", "-m", packed, "-np", CLIENTS, "-c", 512 * CLIENTS, "-t", threads, "-fa"
        with running(*peer, "on") as flash, running(*peer, "off") as plain:
            own, *theirs = in_turns(*(lambda each=each: rate(each) for each in (port, flash, plain)), rounds=3)
    card.row(f"{CLIENTS} clients: tokens/s, and llama-server's at Q4_0", f"{own:.1f}", f"{max(theirs):.1f}")
    card.target(f"{CLIENTS} clients / llama-server", own / max(theirs), least=1.3)


def random_schema(rng: random.Random, depth: int = 0) -> dict[str, Any]:
    kind = "object" if not depth else rng.choice(["object", "array", "union", *["value"] * 3 * depth])
    if kind == "object":
        names = rng.sample(["name", "city", "age", "tags", "price", "note", "día", "items", "ok"], rng.randint(1, 4))
        properties, required = {name: random_schema(rng, depth + 1) for name in names}, names[: rng.randint(1, 4)]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, depth + 1), "minItems": 1, "maxItems": rng.randint(1, 4)}
    if kind == "union":
        return {"anyOf": [random_schema(rng, depth + 1), {"type": "null"}]}
    return rng.choice(
        [
            {"type": "string"},
            {"type": "string", "maxLength": rng.randint(5, 60)},
            {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
            {"type": "string", "format": "date"},
            {"enum": ["red", "grün", 3, None]},
            {"type": "integer", "minimum": -5, "maximum": rng.randint(0, 5000)},
            {"type": "number", "exclusiveMinimum": 0},
            {"type": "boolean"},
        ]
    )


def schemas(card: Scorecard) -> None:
    """Each answer is followed by a free one of as many tokens, to a prompt as long."""
    rng, seconds, finished, valid = random.Random(0), [0.0, 0.0], 0, 0

    def answer(which: int, body: dict[str, Any]) -> Any:
        start = time.perf_counter()
        with sent(port, CHAT, body | {"temperature": 0.7, "seed": 0}) as response:
            found = json.load(response)
        seconds[which] += time.perf_counter() - start
        return found

    with ours(SMALL, "--context", 2048, "--batch", 1) as port:
        answer(0, user("Hi") | {"response_format": {"type": "json_object"}, "max_tokens": 8})
        seconds[0] = 0
        for number in range(200):
            schema, text = random_schema(rng), f"{number}. Answer in JSON. {rng.choice(QUESTIONS)}"
            form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
            found = answer(0, user(f"A{text}") | {"response_format": form, "max_tokens": 160})
            answer(1, user(f"B{text}") | {"ignore_eos": True, "max_tokens": found["usage"]["completion_tokens"]})
            if (choice := found["choices"][0])["finish_reason"] == "stop":
                checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
                finished, valid = finished + 1, valid + checker.is_valid(json.loads(choice["message"]["content"]))
    card.row("Answers under 200 schemas: finished, and valid", finished, valid)
    card.target("Valid / finished", valid / finished, least=1)
    card.target("Time under a schema / without", seconds[0] / seconds[1], most=1.1)


def bad_body(rng: random.Random) -> Any:
    wide = "\U0001f600" + "x" * 1_000_000
    huge = {"type": "object", "properties": {f"key{n}": {"type": "string", "maxLength": n} for n in range(1200)}}
    return rng.choice(
        [
            b'{"messages": [',
            b"[" * 500_000,
            user("Hi") | {"temperature": "hot"},
            user(TEXT),
            json.dumps(user(wide), ensure_ascii=False).encode(),
            user("Hi") | {"metadata": [[]] * 30_000, "mirostat": 1},
            user("Hi") | {"response_format": {"type": "json_schema", "json_schema": {"schema": huge | {"not": {}}}}},
            user("x" * 3_000_000),
        ]
    )


def load(card: Scorecard) -> None:
    rng, text = random.Random(0), {"type": "string", "maxLength": 3000}
    extras = [{}] * 4 + [{"logprobs": True, "top_logprobs": 5}, {"frequency_penalty": 0.5}]
    extras.append({"response_format": {"type": "json_schema", "json_schema": {"schema": text}}})
    bodies = [
        user(f"{TEXT[: rng.choice([0, 0, 0, 400, 1500])]}\n{question}")
        | {"temperature": 0, "max_tokens": rng.randint(4, 48)}
        | rng.choice(extras)
        for question in QUESTIONS * 4
    ]

    def request(number: int) -> bool | None:
        """Whether it got what it should. None if it left."""
        own = random.Random(number)
        index, roll = own.randrange(len(bodies)), own.random()
        if roll < 0.1:
            with suppress(ConnectionError), sent(port, CHAT, bad_body(own)) as response:
                return response.status in (400, 413, 429) and "error" in json.load(response)
            return False
        if roll < 0.3:
            streamed(port, bodies[index] | {"max_tokens": 300}, leave_after=own.randint(1, 8))
            return None
        return streamed(port, bodies[index])[0] == alone[index]

    with ours(SMALL, "--memory", "1GiB", "--context", 1024, "--batch", CLIENTS) as port, ThreadPoolExecutor(32) as pool:
        alone, outcomes, resident = [streamed(port, body)[0] for body in bodies], [], []
        for start in range(0, 1000, 250):
            outcomes += pool.map(request, range(start, start + 250))
            resident.append(metric(port, "process_resident_memory_bytes"))
        peak, planned = (metric(port, f'snugfit_memory_bytes{{device="cpu",kind="{k}"}}') for k in ("peak", "planned"))
    card.row("1,000 requests: left midway, and answered wrongly", outcomes.count(None), outcomes.count(False))
    card.row("Peak MiB, and planned", round(peak / MIB), round(planned / MIB))
    card.row("Resident MiB after each 250", " ".join(str(round(each / MIB)) for each in resident), "")
    card.target("Wrong answers", outcomes.count(False), most=0)
    card.target("Peak / planned", peak / planned, most=1)
    card.target("Resident after 1,000 / after 250", resident[-1] / resident[0], most=1.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="one, many, schemas or load. Default: all.")
    parser.add_argument("--llama-cpp", type=Path, help="The folder of llama-server and llama-quantize, for `many`.")
    arguments, card = parser.parse_args(), Scorecard()
    parts = {
        "one": lambda: [one_client(card, model) for model in (LARGE, SMALL)],
        "many": lambda: many_clients(card, LARGE, arguments.llama_cpp),
        "schemas": lambda: schemas(card),
        "load": lambda: load(card),
    }
    if "many" in (chosen := arguments.parts or [*parts]) and not arguments.llama_cpp:
        parser.error("`many` needs --llama-cpp")
    card.header("Measure", "", "")
    for name in chosen:
        parts[name]()
    card.finish()


if __name__ == "__main__":
    main()
