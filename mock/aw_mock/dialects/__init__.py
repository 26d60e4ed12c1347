"""The providers' wire formats, as far as the fake provider speaks them."""

from aw_mock.dialects.common import history_fault

__all__ = ["history_fault"]
