"""Peer memory among processes. test_peer_streams.c has its operations, and tests/models the
layouts that use it."""

import re

from harness import mpirun, program


def test_dispatch_gives_the_same_bits_and_a_wrong_word_ends_its_use():
    result = mpirun("-np", 4, program("check_peer_memory"), 8, 2, 3)
    for ranks in 8, 2, 3:
        found = re.findall(
            rf"circles of {ranks}: the same results \((\d+) values\), (\d+) deliveries against 0",
            result.stdout,
        )
        assert len(found) == 4, result.stdout
        # Two for each layer with fixed sizes and at most 8 rows.
        expected = 2 * sum(layer % 7 != 0 and layer * 5 % 12 < 8 for layer in range(60))
        assert all(int(values) > 10000 and int(count) == expected for values, count in found)
    assert result.stdout.count("after a difference: unused") == 4
    assert result.stderr.count("peer memory is not used") == 1
    assert "on rank 3, its results differ" in result.stderr
