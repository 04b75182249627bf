"""Each request option of `vllm serve` does to transformers' logits what its definition says."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import regex
import torch

from model_patches.checkpoints import write_random_checkpoint
from model_patches.checkpoints.tokenizer import END_OF_TURN, SPECIAL_IDS, build_tokenizer
from tests.engine.client import COMPLETIONS, complete, request_body, serve_our_layers
from tests.engine.harness import Truth, float32_config, sequences

pytestmark = pytest.mark.engine

CONFIG = float32_config()
VOCABULARY, END = CONFIG["vocab_size"], SPECIAL_IDS[END_OF_TURN]
TOKENIZER = build_tokenizer(VOCABULARY)
PROMPT = TOKENIZER.encode("Pack my box with five dozen liquor jugs.").ids
SHORT_PROMPT, LONG_PROMPT = sequences(3, 450)
SAMPLED = {"temperature": 1.0, "max_tokens": 24, "logprobs": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("tiny"), CONFIG)


@pytest.fixture(scope="module")
def server(folder):
    with serve_our_layers(folder, dtype="float32", max_num_batched_tokens=200) as server:
        yield server


@pytest.fixture(scope="module")
def logits_for(folder):
    """transformers' logits at each of the `new` tokens that follow a prompt."""
    engine = Truth(folder).engine

    @torch.no_grad()
    def logits_for(prompt, new):
        ids = torch.tensor([[*prompt, *new[:-1]]], device=engine.device)
        return engine.model(ids, use_cache=False).logits[0, -len(new) :].double().cpu()

    return logits_for


def assert_scored(choice, logits):
    expected = logits.log_softmax(-1)[range(len(logits)), choice.tokens]
    assert choice.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def at_once(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda options: complete(server, PROMPT, **options)[0], requests))


# Among a few tokens, the same ones recur. Half of these are in the prompt.
FEW = {"allowed_token_ids": [*PROMPT[:6], *range(300, 306)]}
BIAS = {"logit_bias": {token: 3.0 - token % 7 for token in range(0, 500, 2)}}
PENALTIES = {"presence_penalty": 1.5, "frequency_penalty": 0.4, "repetition_penalty": 1.6}
GREEDY = {
    "presence": FEW | {"presence_penalty": 1.5},
    "frequency": FEW | {"frequency_penalty": 0.4},
    "negative frequency": {"frequency_penalty": -1.5},
    "repetition": {"repetition_penalty": 1.6},
    "logit_bias": BIAS,
    "all together": FEW | BIAS | PENALTIES,
}


def greedy_tokens(logits, history, options):
    """The best token of each step under `options`, after the tokens of `history` before it."""
    best = []
    for step, row in enumerate(logits.clone()):
        for token, bias in options.get("logit_bias", {}).items():
            row[token] += bias
        factor = options.get("repetition_penalty", 1.0)
        for token in {*PROMPT, *history[:step]}:
            row[token] *= 1 / factor if row[token] > 0 else factor
        for token in set(history[:step]):
            row[token] -= options.get("presence_penalty", 0.0)
            row[token] -= options.get("frequency_penalty", 0.0) * history[:step].count(token)
        allowed = options.get("allowed_token_ids", range(VOCABULARY))
        best.append(max(allowed, key=row.tolist().__getitem__))
    return best


@pytest.fixture(scope="module")
def greedy_choices(server):
    """Sent together, so that each request must find its own settings in a batch."""
    requests = [options | {"max_tokens": 48, "logprobs": 0} for options in GREEDY.values()]
    return dict(zip(GREEDY, at_once(server, requests), strict=True))


@pytest.mark.parametrize("name", GREEDY)
def test_penalties_and_biases(greedy_choices, logits_for, name):
    choice, options = greedy_choices[name], GREEDY[name]
    logits = logits_for(PROMPT, choice.tokens)
    assert choice.tokens == greedy_tokens(logits, choice.tokens, options)
    assert_scored(choice, logits)
    for ignored in options:
        others = {key: value for key, value in options.items() if key != ignored}
        assert choice.tokens != greedy_tokens(logits, choice.tokens, others), f"{ignored} is idle"


@pytest.mark.parametrize("least", [0, 1, 7])
def test_min_tokens_holds_back_the_end(server, logits_for, least):
    eager_to_end = {"logit_bias": {END: 100}, "ignore_eos": False}
    (choice,) = complete(server, PROMPT, min_tokens=least, **eager_to_end)
    logits = logits_for(PROMPT, choice.tokens)
    logits[:, END] = -math.inf
    assert choice.tokens == [*logits[:least].argmax(-1).tolist(), END]
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("temperature", "top_k", "nucleus"),
    [(0.5, None, None), (2.0, 5, None), (1.0, None, 4), (2.0, 8, 3)],
    ids=["temperature", "top_k", "top_p", "top_k then top_p"],
)
def test_draws_follow_the_cut_distribution(server, logits_for, temperature, top_k, nucleus):
    draws, options = 300, {"temperature": temperature}
    chances, ranked = (logits_for(SHORT_PROMPT, [0])[0] / temperature).softmax(0).sort(0, True)
    if top_k:
        options["top_k"], chances = top_k, chances[:top_k] / chances[:top_k].sum()
    if nucleus:
        # Halfway into the last token to keep, so that rounding cannot move the cut.
        options["top_p"] = float(chances[:nucleus].sum() - chances[nucleus - 1] / 2)
        chances = chances[:nucleus] / chances[:nucleus].sum()
    choices = complete(server, SHORT_PROMPT, n=draws, seed=1, max_tokens=1, **options)
    counts = torch.tensor([choice.tokens[0] for choice in choices]).bincount(minlength=VOCABULARY)
    counts = counts[ranked]
    if top_k or nucleus:
        assert counts.nonzero().flatten().tolist() == list(range(len(chances)))
    # The Kolmogorov-Smirnov bound, which a right sampler passes with all but 1 seed in 10,000.
    distance = (counts[: len(chances)] / draws - chances).cumsum(0).abs().max()
    assert distance < math.sqrt(math.log(2 / 1e-4) / (2 * draws))


def test_every_step_keeps_to_top_k_and_top_p(server, logits_for):
    hot = SAMPLED | {"temperature": 2.0, "seed": 3}
    by_k, by_p = at_once(server, [hot | {"top_k": 3}, hot | {"top_p": 0.2}])

    def better_chances(choice):
        chances = (logits_for(PROMPT, choice.tokens) / 2.0).softmax(-1)
        return chances * (chances > chances[range(len(chances)), choice.tokens][:, None])

    assert 0 < better_chances(by_k).count_nonzero(1).max() < 3
    assert 0 < better_chances(by_p).sum(1).max() < 0.2


def test_a_seed_fixes_the_answer_in_any_batch(server, logits_for):
    (alone,) = complete(server, PROMPT, seed=7, **SAMPLED)
    same, *others = at_once(server, [SAMPLED | {"seed": seed} for seed in (7, 8, -7, None, None)])
    assert same.tokens == alone.tokens
    assert len({tuple(choice.tokens) for choice in (same, *others)}) == 5
    assert_scored(same, logits_for(PROMPT, same.tokens))


def test_n_gives_answers_of_their_own(server, logits_for):
    choices = complete(server, LONG_PROMPT, n=3, seed=7, **SAMPLED)
    assert len({tuple(choice.tokens) for choice in choices}) == 3
    for choice in choices:
        assert len(choice.tokens) == SAMPLED["max_tokens"]
        assert_scored(choice, logits_for(LONG_PROMPT, choice.tokens))


def assert_lists_the_best(listed, logprobs, token, count):
    """By value, since two tokens may tie for the last place."""
    assert token in listed and len(listed) in (count, count + 1)
    assert listed == pytest.approx({each: float(logprobs[each]) for each in listed}, abs=1e-4)
    best = sorted(listed.values(), reverse=True)[:count]
    assert best == pytest.approx(logprobs.topk(count).values.tolist(), abs=1e-4)


def test_top_logprobs(server, logits_for):
    counts = 1, 5, 20
    choices = at_once(server, [SAMPLED | {"seed": 2, "logprobs": count} for count in counts])
    for count, choice in zip(counts, choices, strict=True):
        expected = logits_for(PROMPT, choice.tokens).log_softmax(-1)
        for step in zip(choice.alternatives, expected, choice.tokens, strict=True):
            assert_lists_the_best(*step, count)


def test_logprobs_of_a_prompt_that_is_cached_and_cut(server, logits_for):
    complete(server, LONG_PROMPT, max_tokens=1)
    reply = server.post(COMPLETIONS, request_body(LONG_PROMPT, max_tokens=1, prompt_logprobs=3))
    first, *steps = reply["choices"][0]["prompt_logprobs"]
    assert first is None
    expected = logits_for(LONG_PROMPT[:1], LONG_PROMPT[1:]).log_softmax(-1)
    for step, logprobs, token in zip(steps, expected, LONG_PROMPT[1:], strict=True):
        listed = {int(each): entry["logprob"] for each, entry in step.items()}
        assert_lists_the_best(listed, logprobs, token, 3)


def test_a_stream_adds_up_to_the_whole_reply(server, logits_for):
    options = SAMPLED | {"seed": 5, "n": 2, "max_tokens": 64}
    whole, streamed = (complete(server, PROMPT, stream=on, **options) for on in (False, True))
    for expected, choice in zip(whole, streamed, strict=True):
        assert choice.chunks > 1 and choice.finish_reason == "length"
        assert (choice.tokens, choice.text) == (expected.tokens, expected.text)
        assert_scored(choice, logits_for(PROMPT, choice.tokens))


def test_a_streamed_chat(server, logits_for):
    body = {"messages": [{"role": "user", "content": "Hello"}], "return_token_ids": True}
    with server.stream("/v1/chat/completions", body | {"temperature": 0, "max_tokens": 16}) as sse:
        tokens = [t for chunk in sse for t in chunk["choices"][0].get("token_ids") or ()]
    prompt = TOKENIZER.encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n").ids
    assert len(tokens) == 16
    assert tokens == logits_for(prompt, tokens).argmax(-1).tolist()


SCHEMA = {
    "type": "object",
    "properties": {"fruit": {"enum": ["fig", "pear", "plum"]}, "ripe": {"type": "boolean"}},
    "required": ["fruit", "ripe"],
    "additionalProperties": False,
}
_JSON_PARTS = r"\{", '"fruit"', ":", '"(fig|pear|plum)"', ",", '"ripe"', ":", "(true|false)", r"\}"
_CODE = "[A-F]{3}-[0-9]{2,4}( [a-z]{2}){2}"
# Each constraint, and the texts that meet it as a pattern.
STRUCTURES = {
    "choice": ({"choice": ["north", "no", "south", "so be"]}, "north|no|south|so be"),
    "regex": ({"regex": _CODE}, _CODE),
    "json": ({"json": SCHEMA}, r"[ \n\r\t]*".join(_JSON_PARTS)),
}


def tokens_that_fit(pattern, before):
    text = TOKENIZER.decode(before)
    words = {token: TOKENIZER.decode([token], False) for token in range(VOCABULARY)}
    fitting = [
        t for t, word in words.items() if regex.fullmatch(pattern, text + word, partial=True)
    ]
    return [*fitting, END] if regex.fullmatch(pattern, text) else fitting


@pytest.mark.parametrize("name", STRUCTURES)
def test_structured_output_takes_the_best_token_that_fits(server, logits_for, name):
    constraint, pattern = STRUCTURES[name]
    # A random model would write the white space that JSON allows for ever.
    blanks = TOKENIZER.encode(" \n\r\t").ids
    options = {"logit_bias": dict.fromkeys(blanks, -100), "max_tokens": 64, "logprobs": 0}
    constrained = options | {"structured_outputs": constraint, "ignore_eos": False}
    choice, free = at_once(server, [constrained, {"max_tokens": 64}])
    assert choice.finish_reason == "stop" and regex.fullmatch(pattern, choice.text)
    if name == "json":
        assert json.loads(choice.text).keys() == SCHEMA["properties"].keys()
    logits = logits_for(PROMPT, choice.tokens)
    mask = torch.full_like(logits, -math.inf)
    for step, row in enumerate(mask):
        row[tokens_that_fit(pattern, choice.tokens[:step])] = 0
    # vLLM masks before it takes log-probabilities, so they show any token wrongly let through.
    assert_scored(choice, logits + mask)
    assert choice.tokens == greedy_tokens(logits + mask, choice.tokens, options)
    assert free.tokens == logits_for(PROMPT, free.tokens).argmax(-1).tolist()
