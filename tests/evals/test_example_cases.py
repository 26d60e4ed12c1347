"""The example pack's own cases."""

from pathlib import Path

from aw_serve.testing import cases_as_tests

test_cases = cases_as_tests(Path(__file__).parents[2] / "examples" / "packs")
