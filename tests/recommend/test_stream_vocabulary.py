"""Ids that get rows when they are frequent, and lose them when they are idle."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flink_gpu.compute.recommend.stream_vocabulary import StreamVocabulary, keys_for
from flink_gpu.kernels import category_keys


def keys(values, feature=1):
    return keys_for(feature, np.array(values, np.uint64))


@given(st.lists(st.lists(st.tuples(st.integers(1, 2), st.integers(0, 12)), max_size=20), max_size=8))
def test_an_id_gets_a_row_of_its_own_when_it_has_come_often_enough(steps):
    vocabulary, counts, given_out = StreamVocabulary(1 << 16, [3, 1]), Counter(), {}
    for step, pairs in enumerate(steps, 1):
        _, new_rows = vocabulary.take_in(
            np.array([keys([value], feature)[0] for feature, value in pairs], np.uint64), step
        )
        counts.update(pairs)
        rows = {pair: vocabulary.find(keys([pair[1]], pair[0]))[0] for pair in counts}
        own = {pair: row for pair, row in rows.items() if counts[pair] >= (3, 1)[pair[0] - 1]}
        assert all(row == pair[0] for pair, row in rows.items() if pair not in own)
        assert sorted(new_rows) == sorted(row for pair, row in own.items() if pair not in given_out)
        assert given_out.items() <= own.items() and len(set(own.values())) == len(own) == vocabulary.size
        given_out = own


def test_ids_in_use_outlast_a_flood_of_new_ones():
    vocabulary, regulars = StreamVocabulary(1024, [1]), keys(range(300))
    vocabulary.take_in(regulars, 1)
    rows = vocabulary.find(regulars)
    for step in range(2, 200):
        passing = keys(range(1000 * step, 1000 * step + 200))
        vocabulary.take_in(np.concatenate([regulars, passing]), step)
        assert (vocabulary.find(passing) >= vocabulary.shared_rows).mean() > 0.99
    assert (
        vocabulary.find(regulars).tolist() == rows.tolist()
        and vocabulary.size == 1024 - vocabulary.shared_rows
    )
    vocabulary.expire(198)
    assert (
        vocabulary.size == pytest.approx(500, abs=2)
        and len(vocabulary.take_expired()) == 1016 - vocabulary.size
    )


def test_numpy_finds_what_the_kernel_does(monkeypatch):
    vocabulary, wanted = StreamVocabulary(512, [1] * 9), np.append(keys(range(900), 9), np.uint64(0))
    vocabulary.take_in(wanted[:450], 1)
    expected = vocabulary.find(wanted)
    monkeypatch.setattr(category_keys, "_native", lambda: None)
    assert vocabulary.find(wanted).tolist() == expected.tolist() and set(expected[450:]) == {0, 9}
