"""Stand-ins for a model, for tests and demonstrations."""

from aw_mock.fake_provider import FakeProvider
from aw_mock.scripted import ScriptedModel

__all__ = ["FakeProvider", "ScriptedModel"]
