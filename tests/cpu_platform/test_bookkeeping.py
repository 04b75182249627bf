"""One batch throughout: request 2 decodes its 6th token, request 0 prefills tokens 2 to 4 of 6."""

import pytest
import torch

from model_patches.engine.cpu_platform import bookkeeping


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def stale(*shape, dtype=torch.int64):
    return torch.full(shape, 99, dtype=dtype)


REQUESTS = ints([2, 0])
OFFSETS = ints([0, 1, 4, 4])
COMPUTED = ints([2, 0, 5])
PREFILL_LENS = ints([6, 0, 4])
TOKEN_IDS = ints([[10, 11, 12, 13, 14, 15, 0], [0] * 7, [20, 21, 22, 23, 24, 25, 0]])
TABLE = ints([[7, 3, 8], [1, 1, 1], [4, 9, 6]])


def test_block_tables_follow_the_batch_and_drop_stale_blocks():
    out = stale(4, 3, dtype=torch.int32)
    bookkeeping.gather_block_table(TABLE, out, REQUESTS, ints([2, 3, 3]), 3)
    assert out.tolist() == [[4, 9, 6], [7, 3, 0], [0, 0, 0], [99, 99, 99]]


@pytest.mark.parametrize(("enabled", "expected"), [(True, [37, 30, 31, 12, -1]), (False, [-1] * 5)])
def test_slots(enabled, expected):
    slots, positions = stale(5), torch.tensor([5, 2, 3, 4, 99])
    bookkeeping.compute_slot_mapping(TABLE, slots, REQUESTS, OFFSETS, positions, 4, enabled, -1)
    assert slots.tolist() == expected


def test_input_ids_come_from_the_prompt_or_the_last_sample():
    input_ids, lookahead = stale(5, dtype=torch.int32), stale(2, 3, dtype=torch.int32)
    bookkeeping.prepare_prefill_inputs(
        input_ids, lookahead, REQUESTS, OFFSETS, TOKEN_IDS, PREFILL_LENS, COMPUTED
    )
    assert lookahead.tolist() == [[15, 99, 99], [0, 99, 99]]
    last = torch.tensor([[77], [78], [25]])
    rows = bookkeeping.combine_sampled_and_draft_tokens(
        input_ids, REQUESTS, last, OFFSETS, ints([6, 5]), PREFILL_LENS, last[:, :0], None, 2, 1
    )
    assert input_ids.tolist() == [25, 12, 13, 14, 99]
    assert rows.tolist() == [0, 3]


def test_positions_and_lengths():
    positions, seq_lens = stale(5), stale(3, dtype=torch.int32)
    bookkeeping.prepare_pos_seq_lens(REQUESTS, OFFSETS, COMPUTED, positions, seq_lens)
    assert positions.tolist() == [5, 2, 3, 4, 99]
    assert seq_lens.tolist() == [6, 5, 0]


def test_mrope_positions_are_stored_for_prompts_and_shifted_after():
    positions = stale(2, 5)
    stored = torch.arange(6, dtype=torch.int32)[:, None] * 100 + torch.arange(7, dtype=torch.int32)
    bookkeeping.prepare_mrope_positions(
        positions, stored, ints([50, 0, -2]), REQUESTS, OFFSETS, PREFILL_LENS, COMPUTED
    )
    assert positions.tolist() == [[3, 2, 3, 4, 99], [3, 102, 103, 104, 99]]


def test_post_update_records_only_real_samples():
    computed, token_ids, total_lens = COMPUTED.clone(), TOKEN_IDS.clone(), ints([6, 0, 6])
    last, counts = stale(3, 1), torch.zeros(3, 4, dtype=torch.int32)
    samples = torch.tensor([[3], [1], [2]]), ints([1, 0, 1]), ints([0, 0, 0])
    bookkeeping.post_update(
        ints([2, 0, -1]), computed, last, counts, *samples, OFFSETS, token_ids, total_lens
    )
    assert computed.tolist() == [5, 0, 6]
    assert total_lens.tolist() == [6, 0, 7]
    assert last.flatten().tolist() == [99, 99, 3]
    assert token_ids[:, 6].tolist() == [0, 0, 3]
    assert counts.nonzero().tolist() == [[2, 3]]


def test_prompt_targets_stop_at_the_end_of_a_full_row():
    targets = bookkeeping.get_prompt_logprobs_token_ids(
        4, OFFSETS, REQUESTS, COMPUTED, TOKEN_IDS[:, :6]
    )
    assert targets.tolist() == [0, 13, 14, 15]
