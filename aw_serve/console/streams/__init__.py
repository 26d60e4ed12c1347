"""Live events for HTTP listeners: from the replicas while a run is at work, and from its journal otherwise."""
