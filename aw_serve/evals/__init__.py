"""Tries agents on recorded turns and on cases, with their real models and none of their tools' effects."""
