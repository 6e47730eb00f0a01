"""The scheduler and the page table, against a cache that stores, in each cell, the tokens up to that position."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from cgpo_lightning.sampling.interface import Request
from cgpo_lightning.sampling.pages import PageTable
from cgpo_lightning.sampling.scheduler import Scheduler

PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=14)
REQUESTS = st.lists(st.builds(Request, PROMPTS, st.integers(1, 12), st.integers(0, 7)), min_size=1, max_size=12)


def drive(table, cells, requests, slots, steps):
    scheduler, size, finished = Scheduler(table, enumerate(requests), slots, steps), table.page_size, []

    def cell(row, position):
        return row.pages[position // size].number, position % size

    while True:
        scheduler.make_room()
        admission = scheduler.admit()
        if not scheduler.running:
            return finished
        held = Counter(page for row in scheduler.running for page in row.pages)
        assert all(page.holders == count for page, count in held.items())
        assert sorted(page.number for page in [*held, *table.free]) == list(range(1, table.touched + 1))
        assert table.touched <= table.capacity and len(scheduler.running) <= slots
        for row, shared in admission.prefills:
            cells |= {cell(row, n): row.context()[: n + 1].tolist() for n in range(shared, row.position)}
        old = dict(cells)
        for source, target in admission.copies:
            cells |= {(target.number, n): old.get((source.number, n)) for n in range(size)}
        for row, known in admission.remainders:
            assert all(row.pages[n // size].holders == 1 for n in range(known, row.position))
            cells |= {cell(row, n): row.context()[: n + 1].tolist() for n in range(known, row.position)}
        for row in list(scheduler.running):
            tokens = [*row.request.prompt_ids, *row.ids]
            assert [cells[cell(row, n)] for n in range(row.position)] == [tokens[:n] for n in range(1, len(tokens))]
            last, taken = row.position + row.tokens_left - 1, min(steps, row.tokens_left)
            for _ in range(steps):  # past its limit a row overwrites its last position, as on a GPU
                position = min(len(tokens) - 1, last)
                assert row.pages[position // size].holders == 1
                cells[cell(row, position)] = list(tokens)
                tokens.append((row.request.seed >> len(tokens) % 3) & 1)
            row.ids += tokens[row.position + 1 :][:taken]
            if not row.tokens_left:
                scheduler.leave(row)
                finished.append(row.key)


@settings(max_examples=300)
@given(REQUESTS, st.integers(1, 6), st.integers(0, 20), st.integers(1, 6), st.integers(1, 4), st.integers(0, 9))
def test_each_row_reads_its_own_tokens_and_no_page_leaks_or_is_written_while_shared(
    requests, page_size, spare, slots, steps, keep
):
    longest = max(len(request.prompt_ids) + request.max_new_tokens - 1 for request in requests)
    table, cells = PageTable(page_size, -(-longest // page_size) + spare), {}
    table.keep = keep
    for _ in range(2):  # the second call finds what the first one left
        assert sorted(drive(table, cells, requests, slots, steps)) == list(range(len(requests)))
        assert table.available == table.capacity
