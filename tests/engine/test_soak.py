"""`vllm serve` under minutes of mixed traffic, in a cache too small for it. Run by `make soak`.

On a GPU a second server has MTP drafts, and also gets grammars and stop strings.
"""

import math
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import psutil
import pytest
import torch

from model_patches.checkpoints import text_config, write_random_checkpoint
from tests import language, training
from tests.engine import draft_traffic
from tests.engine.client import COMPLETIONS, complete, request_body, serve_our_layers
from tests.engine.harness import ON_GPU, Truth, float32_config, sequences

pytestmark = [
    pytest.mark.engine,
    pytest.mark.soak,
    # Any -m replaces the default one, which leaves this out.
    pytest.mark.skipif("'soak' not in config.option.markexpr", reason="needs -m soak"),
]

WARM_UP, REQUESTS, CLIENTS, SAMPLE = 400, 2000, 32, 64
IS_INVARIANT = os.environ.get("VLLM_BATCH_INVARIANT") == "1"
OPTIONS = {"block_size": 192, "num_gpu_blocks_override": 96, "max_num_batched_tokens": 512}
OPTIONS |= {"max_num_seqs": CLIENTS, "max_model_len": 2048}
OPTIONS |= {"dtype": "bfloat16" if IS_INVARIANT and ON_GPU else "float32"}
# Its model has fewer layers, and so needs fewer blocks.
WITH_DRAFTS = {"num_gpu_blocks_override": 48, "structured_outputs_config": draft_traffic.GRAMMARS}
WITH_DRAFTS["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 3}
PREFIXES = 200, 200, 390, 600  # tokens
ABANDONED_TOKENS = 1000
MIB = 1 << 20
MOST_GROWTH = 32 * MIB  # 16 KiB a request


class Request(NamedTuple):
    prompt: list
    options: dict
    hang_up_after: int | None  # chunks
    grammar: str | None = None  # its kind


def with_an_ending(request, chance):
    prompt, options, kind = request.prompt, request.options, chance.random()
    if kind < 0.25:
        return request._replace(options=options | {"stop": draft_traffic.STOPS})
    if kind < 0.5:
        kind, grammar = chance.choice(list(draft_traffic.KINDS_OF_GRAMMAR.items()))
        thought = draft_traffic.in_thought(0, 0, chance.randint(1, 5))
        options = options | {"structured_outputs": grammar, "ignore_eos": False}
        options["max_tokens"] = draft_traffic.CALL_TOKENS
        return Request(prompt + thought, options, None, kind)
    return request


def make_request(number, drafts):
    def text(length, seed):
        return language.text(length, seed) if drafts else sequences(length, seed=seed)[0]

    chance = random.Random(number)
    if number % 200 == 100:
        # A GPU can outrun the clients. These choices outgrow the cache whatever its speed.
        options = {"n": 28, "temperature": 1.0, "seed": number, "max_tokens": 40, "logprobs": 0}
        return Request(text(170, number), options, None)
    length = chance.choice([1, chance.randint(2, 30), *chance.sample(range(30, 190), 3)])
    if chance.random() < 0.03:
        length = chance.randint(400, 800)
    shared = chance.randrange(len(PREFIXES))
    prefix = text(PREFIXES[shared], shared) if chance.random() < 0.3 else []
    prompt = prefix + text(length, len(PREFIXES) + number)
    options = {"max_tokens": chance.randint(1, 48), "stream": chance.random() < 0.5}
    if chance.random() < 0.6:
        options["logprobs"] = chance.choice([0, 1, 5])
    if chance.random() < 0.5:
        options |= {"temperature": chance.choice([0.7, 1.0]), "seed": number}
        options |= chance.choice([{}, {"top_k": 20}, {"top_p": 0.9}, {"presence_penalty": 1.0}])
        options["n"] = chance.choice([1, 1, 1, 2, 3])
    if chance.random() < 0.1:
        budget = min(ABANDONED_TOKENS, OPTIONS["max_model_len"] - len(prompt))
        return Request(prompt, options | {"max_tokens": budget}, chance.choice([0, 1, 5]))
    request = Request(prompt, options, None)
    return with_an_ending(request, chance) if drafts else request


def send(server, request):
    if request.hang_up_after is None:
        return complete(server, request.prompt, **request.options)
    with server.stream(COMPLETIONS, request_body(request.prompt, **request.options)) as chunks:
        list(islice(chunks, request.hang_up_after))
    return None


def send_all(server, requests):
    pool = ThreadPoolExecutor(CLIENTS)
    try:
        return list(pool.map(lambda request: send(server, request), requests))
    except Exception:
        print(*[line for line in server.log().splitlines() if "ERROR" in line][:200], sep="\n")
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def metrics_when_idle(server):
    """Only an idle server shows a request or a block that it never let go."""
    gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    deadline = time.monotonic() + 30
    while any((metrics := server.metrics())[name] for name in gauges):
        assert time.monotonic() < deadline, {name: metrics[name] for name in gauges}
        time.sleep(0.2)
    return metrics


def memory(server):
    root = psutil.Process(server.pid)
    tree = [process.memory_info() for process in (root, *root.children(recursive=True))]
    # The kernel may drop a library's pages, which would hide a leak from the first sum.
    used = {
        "resident": sum(each.rss for each in tree),
        "anonymous": sum(each.rss - each.shared for each in tree),
    }
    if ON_GPU:  # Of the whole card, since a container hides which process holds what.
        free, total = torch.cuda.mem_get_info()
        used["device"] = total - free
    return used


class Soak(NamedTuple):
    answered: list  # each request that was awaited, with its choices
    abandoned: list
    counted: dict  # what the traffic added to each metric
    memory: list  # after the warm-up, and after each quarter of the traffic


@pytest.fixture(scope="module", params=["plain", pytest.param("drafts", marks=pytest.mark.gpu)])
def drafts(request):
    return request.param == "drafts"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, drafts):
    path, is_float32 = tmp_path_factory.mktemp("tiny"), OPTIONS["dtype"] == "float32"
    if drafts:
        return training.write_trained(path, training.DENSE if is_float32 else training.MOE)
    return write_random_checkpoint(path, float32_config() if is_float32 else text_config("tiny"))


@pytest.fixture(scope="module")
def server(folder, drafts):
    options = OPTIONS | (WITH_DRAFTS if drafts else {})
    variables = {"VLLM_COMPUTE_NANS_IN_LOGITS": "1"}
    if drafts:  # Our attention even in float32, and so steps that are played from recordings.
        variables["VLLM_USE_COREX_FUSED_PAGED_PREFILL"] = "1"
    with serve_our_layers(folder, variables, **options) as server:
        yield server


@pytest.fixture(scope="module")
def soak(server, drafts):
    send_all(server, [make_request(REQUESTS + number, drafts) for number in range(WARM_UP)])
    before, used, replies = metrics_when_idle(server), [memory(server)], []
    requests, start = [make_request(number, drafts) for number in range(REQUESTS)], time.monotonic()
    for first in range(0, REQUESTS, REQUESTS // 4):
        replies += send_all(server, requests[first : first + REQUESTS // 4])
        after = metrics_when_idle(server)
        used.append(memory(server))
    print(f"\n{REQUESTS} requests in {time.monotonic() - start:.0f} s, {OPTIONS['dtype']}")
    return Soak(
        [pair for pair in zip(requests, replies, strict=True) if pair[1]],
        [request for request in requests if request.hang_up_after is not None],
        {name: value - before.get(name, 0) for name, value in after.items()},
        used,
    )


def test_every_answer_is_whole_and_finite(server, soak):
    assert len(soak.answered) + len(soak.abandoned) == REQUESTS
    for request, choices in soak.answered:
        for choice in choices:
            if choice.finish_reason == "stop":
                assert request.grammar or "stop" in request.options
            else:
                assert choice.finish_reason == "length"
                assert len(choice.tokens) == request.options["max_tokens"]
            assert not any(stop in choice.text for stop in request.options.get("stop", ()))
            assert len(choice.logprobs) == len(choice.tokens) * ("logprobs" in request.options)
            # The server would report minus infinity as -9999.
            assert all(math.isfinite(value) and -100 < value <= 0 for value in choice.logprobs)
    assert server.metrics()["corrupted_requests_total"] == 0, "some logits were NaN"
    _, while_serving = server.log().split("Application startup complete")
    assert server.is_ready() and "Traceback" not in while_serving


def test_what_was_meant_to_happen_did(soak, drafts):
    names = "num_preemptions_total", "prefix_cache_hits_total", "prompt_tokens_total"
    print("\n", {name: soak.counted[name] for name in names})
    assert all(soak.counted[name] > 0 for name in names)
    if drafts:
        drafted, accepted = (
            soak.counted[f"spec_decode_num_{kind}_tokens_total"] for kind in ("draft", "accepted")
        )
        print(f"{accepted} of {drafted} drafts accepted")
        assert 0.1 < accepted / drafted < 0.95
        answers = [(request, choice) for request, choices in soak.answered for choice in choices]
        assert any("stop" in r.options and c.finish_reason == "stop" for r, c in answers)
        whole = [(r.grammar, c) for r, c in answers if r.grammar]
        whole = [(kind, c) for kind, c in whole if kind == "tool" or c.finish_reason == "stop"]
        called = [kind for kind, c in whole if draft_traffic.checked_calls(kind, c.text)]
        assert set(called) == {"json", "tool"}


def test_hanging_up_stops_a_request(soak):
    delivered = sum(len(choice.tokens) for _, choices in soak.answered for choice in choices)
    wasted = soak.counted["generation_tokens_total"] - delivered
    asked = sum(r.options["max_tokens"] * r.options.get("n", 1) for r in soak.abandoned)
    print(f"\n{delivered} tokens delivered; {len(soak.abandoned)} hang-ups: {wasted} of {asked}")
    assert 0 < wasted < asked / 2


@pytest.mark.parametrize(
    "kind", ["resident", "anonymous", pytest.param("device", marks=pytest.mark.gpu)]
)
def test_memory_does_not_grow(soak, kind):
    used = [sample[kind] for sample in soak.memory]
    print(f"\n{kind} memory in MiB:", [round(each / MIB, 1) for each in used])
    assert used[-1] - used[0] < MOST_GROWTH


@torch.no_grad()
def has_a_tie_between_experts(engine, tokens):
    """Rounding then picks the expert, and either answer is right."""
    ids = torch.tensor([tokens], device=engine.device)
    routers = engine.model.model(ids, use_cache=False, output_router_logits=True).router_logits
    best = torch.cat(routers).topk(engine.model.config.num_experts_per_tok + 1).values
    return (best[:, -2] - best[:, -1]).min() < 1e-5


def test_answers_match_their_solo_runs(folder, server, soak, drafts):
    answered = random.Random(0).sample(soak.answered, len(soak.answered))
    if drafts:  # How vLLM uses a seed depends on where the steps fall.
        answered = [pair for pair in answered if "seed" not in pair[0].options]
    elif not IS_INVARIANT:
        engine = Truth(folder).engine
        answered = (
            (request, choices)
            for request, choices in answered
            if not any(
                has_a_tie_between_experts(engine, request.prompt + c.tokens) for c in choices
            )
        )
    errors = []
    for number, (request, choices) in enumerate(islice(answered, SAMPLE)):
        # The salt keeps the solo run from using any state that the traffic left in the cache.
        solos = complete(server, request.prompt, cache_salt=f"solo{number}", **request.options)
        for choice, solo in zip(choices, solos, strict=True):
            assert choice.tokens == solo.tokens, request.options
            errors += [abs(a - b) for a, b in zip(choice.logprobs, solo.logprobs, strict=True)]
    print(f"\n{SAMPLE} solo runs: {len(errors)} log-probabilities, at most {max(errors):.1e} apart")
    assert max(errors) == 0 if IS_INVARIANT else max(errors) < 1e-4
