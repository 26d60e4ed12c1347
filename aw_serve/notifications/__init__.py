"""Tells other systems and people that a run waits or has ended, by webhooks and by Apprise."""
