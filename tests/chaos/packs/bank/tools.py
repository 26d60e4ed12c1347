from tests.chaos.tools import look, pay, recite

__all__ = ["look", "pay", "recite"]
