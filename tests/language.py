"""A made-up language that a tiny model learns in seconds: prose, thoughts and tool calls.

The words stand in a circle, and prose moves on by one to three of them, so greedy text does not
soon repeat. Two of those steps are about as likely, so a model and its drafter often disagree.
"""

import random
from itertools import accumulate, chain, count, islice

from model_patches.checkpoints.tokenizer import MIN_VOCAB_SIZE, build_tokenizer

VOCABULARY = 2048
TOKENIZER = build_tokenizer(VOCABULARY)
TOOLS, THOUGHT = ("find", "send"), "<think>HUM.</think>"
_WORDS = random.Random(0).sample(range(MIN_VOCAB_SIZE, VOCABULARY), VOCABULARY - MIN_VOCAB_SIZE)


def encode(text):
    return TOKENIZER.encode(text).ids


def decode(tokens):
    return TOKENIZER.decode(tokens, skip_special_tokens=False)


def _prose(chance, length):
    steps = chance.choices((1, 2, 3), (0.55, 0.35, 0.1), k=length - 1)
    places = accumulate(steps, initial=chance.randrange(len(_WORDS)))
    return [_WORDS[place % len(_WORDS)] for place in places]


def _call(chance):
    head = f'<tool_call>{{"name": "{chance.choice(TOOLS)}", "arguments": {{"q": "'
    return [*encode(head), *_prose(chance, chance.randint(2, 5)), *encode('"}}</tool_call>')]


def _passage(chance):
    words, kind = _prose(chance, chance.randint(10, 60)), chance.random()
    if kind < 0.2:
        return [*words, *encode(THOUGHT), *_call(chance)]
    return words


def text(length, seed):
    """Tokens. Training takes the negative seeds, so any other gives held-out text."""
    chance = random.Random(f"text {seed}")
    return list(islice(chain.from_iterable(_passage(chance) for _ in count()), length))
