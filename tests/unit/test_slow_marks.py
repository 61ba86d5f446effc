import pytest

from tests.conftest import SLOW, TESTS
from tests.support.programs import need_root, program


def test_every_pattern_of_slow_tests_matches_some():
    assert [pattern for patterns in SLOW.values() for pattern in patterns if not any(TESTS.glob(pattern))] == []


def test_quick_test_gets_neither_root_nor_other_programs():
    for ask in (need_root, program):
        with pytest.raises(pytest.fail.Exception, match="mark this test slow"):
            ask("sh")
