"""Reads documents, for knowledge and attachments. A format's library is imported with its first file."""
