"""A byte-level tokenizer with a chat template, built without any download."""

import itertools
from collections.abc import Iterator

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END_OF_TEXT = "<|endoftext|>"
END_OF_TURN = "<|im_end|>"
_SPECIAL_TOKENS = (
    END_OF_TEXT,
    "<|im_start|>",
    END_OF_TURN,
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
# Single tokens that stay in decoded text, as Qwen's do. vLLM's parsers look them up.
_MARKS = "<think>", "</think>", "<tool_call>", "</tool_call>"
_BYTES = 256

# Straight after the bytes, so that the ids are the same in a vocabulary of any size.
SPECIAL_IDS = {token: _BYTES + index for index, token in enumerate(_SPECIAL_TOKENS)}
MIN_VOCAB_SIZE = _BYTES + len(_SPECIAL_TOKENS) + len(_MARKS)
CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "eos_token": END_OF_TURN,
    "pad_token": END_OF_TEXT,
    "clean_up_tokenization_spaces": False,
}

CHAT_TEMPLATE = """\
{%- for message in messages -%}
  {{- '<|im_start|>' + message['role'] + '\\n' -}}
  {%- if message['content'] is string -%}
    {{- message['content'] -}}
  {%- elif message['content'] -%}
    {%- for part in message['content'] -%}
      {%- if part['type'] in ('image', 'image_url') -%}
        {{- '<|vision_start|><|image_pad|><|vision_end|>' -}}
      {%- elif part['type'] in ('video', 'video_url') -%}
        {{- '<|vision_start|><|video_pad|><|vision_end|>' -}}
      {%- else -%}
        {{- part['text'] -}}
      {%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\\n' -}}
{%- endif -%}
"""


def _made_up_words() -> Iterator[str]:
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    for length in itertools.count(1):
        for parts in itertools.product(syllables, repeat=length):
            yield "Ġ" + "".join(parts)  # "Ġ" spells a space in the byte-level alphabet.


def build_tokenizer(vocab_size: int) -> Tokenizer:
    """Text encodes to one token a byte. The ids left over decode to made-up words."""
    if vocab_size < MIN_VOCAB_SIZE:
        raise ValueError(
            f"vocab_size is {vocab_size}, but the bytes and special tokens need {MIN_VOCAB_SIZE}"
        )
    tokens = itertools.chain(
        sorted(pre_tokenizers.ByteLevel.alphabet()), _SPECIAL_TOKENS, _MARKS, _made_up_words()
    )
    vocabulary = dict(zip(tokens, range(vocab_size), strict=False))
    tokenizer = Tokenizer(models.BPE(vocab=vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL_TOKENS))
    tokenizer.add_tokens(list(_MARKS))
    return tokenizer
