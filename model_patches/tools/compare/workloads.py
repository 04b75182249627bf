"""What `bench model` times. Each steps the engine's core, as a server does in a process of its own.

Stock compiles kernels for sizes that are new to it, so whatever is timed has run once before.
"""

import random
from collections.abc import Iterator
from statistics import fmean, median
from time import perf_counter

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


def _answer(engine: Engine) -> tuple[float, Tokens]:
    """When the only request's first token came, and all its tokens."""
    first, answer = 0.0, Tokens()
    for _, tokens, is_last in _outputs(engine):
        first, answer = first or perf_counter(), answer + tokens
        if is_last:
            break
    return first, answer


def decode_tokens(steps: int) -> int:
    """Enough that no answer ends while it is timed."""
    return MOST_TOKENS_A_STEP * (2 * WARM_STEPS + REPEATS * steps)


def decode(engine: Engine, batch: int, context: int, steps: int, **style: bool) -> Figures:
    for prompt in engine.random_prompts(batch, context):
        engine.submit(prompt, decode_tokens(steps), **style)
    outputs, started, times = _outputs(engine), set[str](), []
    while len(started) < batch:
        name, _, is_last = next(outputs)
        started.add(name)
        if is_last:
            raise ValueError(f"only {len(started)} of {batch} sequences run at once")
    for count in WARM_STEPS, *[steps] * REPEATS:
        start = perf_counter()
        seen = [next(outputs) for _ in range(count * batch)]
        times.append((perf_counter() - start) * 1e3 / count)
        if len({name for name, _, is_last in seen if not is_last}) < batch:
            raise ValueError(f"the cache cannot hold {batch} sequences for so long")
    return {
        "ms": median(times[1:]),
        "tokens_a_step": fmean(len(tokens) for _, tokens, _ in seen),
        # Sequences that repeat each other share experts, which flatters the time.
        "distinct_tokens": len({tokens[-1] for _, tokens, _ in seen[-batch:]}),
    }


def prefill(engine: Engine, tokens: int, **style: bool) -> Figures:
    times = []
    for prompt in engine.random_prompts(1 + REPEATS, tokens):
        engine.submit(prompt, 1, **style)
        start = perf_counter()
        times.append((_answer(engine)[0] - start) * 1e3)
        engine.cancel()
    return {"ms": median(times[1:])}


def turn(engine: Engine, context: int, **style: bool) -> Figures:
    """An agent's turns on a cached conversation. The first of two conversations rehearses."""
    firsts, wholes = [], []
    for history in engine.random_prompts(2, context):
        engine.submit(history, 1, cached=True, **style)
        history = history + _answer(engine)[1]
        for addition in engine.random_prompts(REPEATS, TURN_PROMPT):
            start = perf_counter()
            engine.submit(history + addition, TURN_ANSWER, cached=True, **style)
            first, answer = _answer(engine)
            wholes.append((perf_counter() - start) * 1e3)
            firsts.append((first - start) * 1e3)
            history = history + addition + answer
    return {"ms": fmean(wholes[REPEATS:]), "first_token_ms": fmean(firsts[REPEATS:])}


def _serve(engine: Engine, clients: int, **style: bool) -> float:
    """Tokens a second, from when the clients have had one answer each until they have had three."""
    lengths, outputs = random.Random(0), _outputs(engine)

    def ask() -> None:
        (prompt,) = engine.random_prompts(1, lengths.randint(*TRAFFIC_PROMPTS))
        engine.submit(prompt, lengths.randint(*TRAFFIC_ANSWERS), mixed=True, **style)

    for _ in range(clients):
        ask()
    for answers in clients, 2 * clients:
        start, count = perf_counter(), 0
        while answers:
            _, tokens, is_last = next(outputs)
            count, answers = count + len(tokens), answers - is_last
            if is_last:
                ask()
    return count / (perf_counter() - start)


def traffic(engine: Engine, clients: int, **style: bool) -> Figures:
    _serve(engine, clients, **style)
    engine.cancel()
    speed = _serve(engine, clients, **style)
    return {"ms": 1e3 / speed, "tokens_a_second": speed}
