import pytest

from cgpo_lightning.errors import CGPOError
from cgpo_lightning.report.batches import read_batches
from cgpo_lightning.report.first_errors import FirstErrors
from cgpo_lightning.report.page import report

TOKENS = ["So", " 2", " +", " 2", " is", " 5"]  # the fork, " +", is characters 4 and 5


@pytest.fixture
def pairs(pair, save):
    rows = [pair(seed, tokens=TOKENS, fork=2) for seed in range(4)]
    return save([*rows, pair(3, tokens=TOKENS, fork=2, sample=1)])


@pytest.mark.parametrize(("offset", "place"), [(0, "before"), (3, "before"), (4, "at"), (5, "at"), (6, "after")])
def test_an_offset_is_placed_by_the_token_that_holds_it(pairs, save, offset, place):
    errors = FirstErrors(str(save([{"pair": 1, "offset": offset}], "marks.jsonl")))
    for batch in read_batches(pairs):
        errors.add(batch)
    assert +errors.counts == {place: 1}


def test_marks_of_every_form_reach_the_page(pairs, tmp_path):
    marks = tmp_path / "marks.csv"
    marks.write_text(
        "pair,problem_id,question,sample,offset,quote\n"
        "1.0,,,,0,\n,id1,,,,is 5\n,,Question 2?,,,+\n,id3,,1.0,12,\n,lost,,,1,\n"
    )
    report(str(pairs), first_errors=str(marks))
    card = pairs.with_suffix(".html").read_text().partition('id="first-errors"')[2].partition("</figure>")[0]
    assert "<td>2</td><td>50.0%</td>" in card.partition("after the least")[2]
    assert f"after a random token in {(0 + 4 + 2 + 5) / 6 / 4:.1%}" in card
    assert "1 of 5 marks match no pair" in card


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ([{"offset": 1}], "line 1 names no response"),
        ([{"pair": 1}], "either `offset`"),
        ([{"pair": 1, "offset": -1}], "whole number from 0"),
        ([{"pair": 1, "offset": 13}], "has 13 characters"),
        ([{"pair": 1, "quote": "seven"}], "not in the response"),
        ([{"pair": 1, "quote": "2"}], "more than once"),
        ([{"problem_id": "id3", "offset": 1}], "both pair 4 and pair 5"),
        ([{"pair": 1, "offset": 1}, {"problem_id": "id0", "offset": 2}], "line 2: pair 1 is marked twice"),
        ([{"problem_id": "other", "offset": 1}], "marks no response"),
    ],
)
def test_a_bad_mark_is_named(pairs, save, marks, message):
    with pytest.raises(CGPOError, match=message):
        report(str(pairs), first_errors=str(save(marks, "marks.jsonl")))
