"""What `bench model` times. Each steps the engine's core, as a server does in a process of its own.

Stock compiles kernels for sizes that are new to it, so whatever is timed has run once before.
"""

import random
from collections.abc import Iterator
from statistics import fmean, median, quantiles
from time import perf_counter
from typing import NamedTuple

from model_patches.tools.compare.engine import Engine, Output, Tokens

Figures = dict[str, float]

WARM_STEPS, REPEATS = 16, 3
MOST_TOKENS_A_STEP = 8
TURN_PROMPT, TURN_ANSWER = 2000, 400
TRAFFIC_PROMPTS, TRAFFIC_ANSWERS = (200, 4000), (100, 400)
# Both must pass: a CPU takes minutes over a few steps, and a grammar compiles during many.
_IDLE_STEPS, _IDLE_SECONDS = 1000, 30


def _outputs(engine: Engine) -> Iterator[Output]:
    idle, since = 0, perf_counter()
    while idle < _IDLE_STEPS or perf_counter() < since + _IDLE_SECONDS:
        outputs = engine.advance()
        yield from outputs
        idle, since = (0, perf_counter()) if outputs else (idle + 1, since)
    raise TimeoutError("the engine gives no more tokens")


def decode_tokens(steps: int) -> int:
    """Enough that no answer ends while it is timed."""
    return MOST_TOKENS_A_STEP * (2 * WARM_STEPS + REPEATS * steps)


def decode(engine: Engine, batch: int, context: int, steps: int, **style: bool) -> Figures:
    for prompt in engine.random_prompts(batch, context):
        engine.submit(prompt, decode_tokens(steps), **style)
    outputs, started, times, waits = _outputs(engine), set[str](), [], []
    while len(started) < batch:
        name, _, is_last = next(outputs)
        started.add(name)
        if is_last:
            raise ValueError(f"only {len(started)} of {batch} sequences run at once")
    for count in WARM_STEPS, *[steps] * REPEATS:
        waited, start = engine.waited, perf_counter()
        seen = [next(outputs) for _ in range(count * batch)]
        times.append((perf_counter() - start) * 1e3 / count)
        waits.append((engine.waited - waited) * 1e3 / count)
        if len({name for name, _, is_last in seen if not is_last}) < batch:
            raise ValueError(f"the cache cannot hold {batch} sequences for so long")
    busy = [whole - wait for whole, wait in zip(times[1:], waits[1:], strict=True)]
    return {
        "ms": median(times[1:]),
        **({"host_ms": median(busy)} if any(waits) else {}),
        "tokens_a_step": fmean(len(tokens) for _, tokens, _ in seen),
        # Sequences that repeat each other share experts, which flatters the time.
        "distinct_tokens": len({tokens[-1] for _, tokens, _ in seen[-batch:]}),
    }


def prefill(engine: Engine, tokens: int, **style: bool) -> Figures:
    times = []
    for prompt in engine.random_prompts(1 + REPEATS, tokens):
        engine.submit(prompt, 1, **style)
        start = perf_counter()
        next(_outputs(engine))
        times.append((perf_counter() - start) * 1e3)
        engine.cancel()
    return {"ms": median(times[1:])}


class _Turn(NamedTuple):
    number: int  # The one numbered 0 only fills the cache.
    known: int  # the tokens that earlier turns have computed or drawn
    tokens: Tokens
    start: float


def _converse(engine: Engine, context: int, clients: int, **style: bool) -> Figures:
    turns: dict[str, _Turn] = {}
    firsts: dict[str, float] = {}
    wholes, again = [], []

    def ask(number: int, history: Tokens, addition: Tokens) -> None:
        prompt = history + addition
        new = _Turn(number, len(history), prompt.copy(), perf_counter())
        name = engine.submit(prompt, TURN_ANSWER if number else 1, cached=True, **style)
        turns[name] = new

    additions = engine.random_prompts(clients * REPEATS, TURN_PROMPT)
    for prompt in engine.random_prompts(clients, context):
        ask(0, [], prompt)
    outputs, filled = _outputs(engine), []
    while turns:
        name, tokens, is_last = next(outputs)
        now, ms = turns[name], (perf_counter() - turns[name].start) * 1e3
        now.tokens.extend(tokens)
        if now.number:
            firsts.setdefault(name, ms)
        if not is_last:
            continue
        del turns[name]
        if not now.number:  # No timed turn waits behind another conversation's whole history.
            filled.append(now.tokens)
            for history in [] if turns else filled:
                ask(1, history, additions.pop())
            continue
        wholes.append(ms)
        again.append(now.known - engine.hits[name])
        if now.number < REPEATS:
            ask(now.number + 1, now.tokens, additions.pop())
    means = map(fmean, (wholes, firsts.values(), again))
    return dict(zip(("ms", "first_token_ms", "recomputed_tokens"), means, strict=True))


def turn(engine: Engine, context: int, clients: int = 1, **style: bool) -> Figures:
    """Agents' turns on cached conversations, after a rehearsal on others."""
    _converse(engine, context, clients, **style)
    return _converse(engine, context, clients, **style)


def _serve(engine: Engine, clients: int, **style: bool) -> Figures:
    """From when the clients have had one answer each until they have had three."""
    lengths, outputs, lasts = random.Random(0), _outputs(engine), dict[str, float]()

    def ask() -> None:
        (prompt,) = engine.random_prompts(1, lengths.randint(*TRAFFIC_PROMPTS))
        engine.submit(prompt, lengths.randint(*TRAFFIC_ANSWERS), mixed=True, **style)

    for _ in range(clients):
        ask()
    for answers in clients, 2 * clients:
        start, count, gaps = perf_counter(), 0, []
        while answers:
            name, tokens, is_last = next(outputs)
            now = perf_counter()
            gaps += [(now - lasts[name]) * 1e3] if name in lasts else []
            count, answers, lasts[name] = count + len(tokens), answers - is_last, now
            if is_last:
                ask()
    speed = count / (perf_counter() - start)
    return {"ms": 1e3 / speed, "tokens_a_second": speed, "p99_gap_ms": quantiles(gaps, n=100)[-1]}


def traffic(engine: Engine, clients: int, **style: bool) -> Figures:
    _serve(engine, clients, **style)
    engine.cancel()
    return _serve(engine, clients, **style)
