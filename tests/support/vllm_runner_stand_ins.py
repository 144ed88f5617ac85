"""PyTorch for the operators with which vLLM 0.36's CPU runner keeps its batch, under their own names.

They cover greedy sampling with no draft tokens.
"""

import torch


def _requests(states, starts):
    """Each request's place in the batch, its row of the runner's state, and its tokens' span."""
    spans = zip(states.tolist(), starts.tolist(), starts.tolist()[1:], strict=False)
    return [(place, state, slice(start, end)) for place, (state, start, end) in enumerate(spans) if state >= 0]


def _positions(done, span):
    return done + torch.arange(span.stop - span.start)


def gather_block_table_cpu(table, out, states, counts, _):
    for place, state in enumerate(states.tolist()):
        out[place, : counts[state]] = table[state, : counts[state]]


def compute_slot_mapping_cpu(table, out, states, starts, positions, size, _, padding):
    out.fill_(padding)
    for _, state, span in _requests(states, starts):
        out[span] = table[state, positions[span] // size] * size + positions[span] % size


def prepare_prefill_inputs_cpu(ids, _, states, starts, tokens, prompt_lengths, done):
    for _, state, span in _requests(states, starts):
        if done[state] < prompt_lengths[state]:
            ids[span] = tokens[state, _positions(done[state], span)]


def get_prompt_logprobs_token_ids_cpu(_, starts, states, done, tokens):
    following = [tokens[state, _positions(done[state] + 1, span)] for _, state, span in _requests(states, starts)]
    return torch.cat(following).long()


def prepare_pos_seq_lens_cpu(states, starts, done, positions, lengths):
    lengths.zero_()
    for place, state, span in _requests(states, starts):
        positions[span] = _positions(done[state], span)
        lengths[place] = positions[span.stop - 1] + 1


def combine_sampled_and_draft_tokens_cpu(ids, states, last, starts, lengths, prompt_lengths, *_):
    for place, state, span in _requests(states, starts):
        if lengths[place] > prompt_lengths[state]:
            ids[span.stop - 1] = last[state].item()
    return starts[1 : len(states) + 1].long() - 1


def post_update_cpu(states, done, last, _, sampled, counts, __, starts, tokens, totals):
    for place, state, span in _requests(states, starts):
        if counts[place]:
            last[state] = tokens[state, totals[state]] = sampled[place, 0].item()
            totals[state] += 1
        done[state] += span.stop - span.start


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)
