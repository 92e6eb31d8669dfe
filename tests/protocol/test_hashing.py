from collections import Counter

import numpy as np

from protocol.hashing import HashStream, content_hash, digest


def test_a_blob_is_named_by_its_plain_blake3_hash():
    published = "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"
    assert content_hash(b"").hex() == published


def test_neither_tags_nor_parts_run_together():
    inputs = [("a", b"bc"), ("ab", b"c"), ("a", b"b", b"c"), ("a", b"bc", b""), ("b", b"bc")]
    assert len({digest(*each) for each in inputs}) == len(inputs)


def test_a_stream_is_the_same_however_it_is_cut():
    stream = HashStream("tag", 1)
    assert stream.take(5) + stream.take(0) + stream.take(95) == HashStream("tag", 1).take(100)


def test_choosing_more_than_there_is_gives_each_member_once():
    assert sorted(HashStream("tag").choose(range(10, 20), 99)) == list(range(10, 20))


def test_every_ordered_choice_is_equally_likely():
    stream = HashStream("tag")
    counts = Counter(tuple(stream.choose(range(4), 2)) for _ in range(6000))
    assert len(counts) == 12
    assert all(420 < count < 580 for count in counts.values())


def test_uniform_values_fill_their_range():
    values = HashStream("tag").uniform(100_000)
    assert values.dtype == np.float32
    assert -1 <= values.min() < -0.999
    assert 0.999 < values.max() < 1
    assert abs(values.mean()) < 0.01


def test_signs_are_balanced():
    signs = HashStream("tag").signs(100_000)
    assert set(signs.tolist()) == {-1, 1}
    assert abs(signs.mean()) < 0.01
