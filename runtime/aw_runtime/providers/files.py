"""Writes an attachment as text, for when it isn't sent as an image or a document."""

from aw_runtime.core.messages import Attachment
from aw_runtime.core.values import as_text


def is_text(file: Attachment) -> bool:
    return file.media_type.startswith("text/")


def as_prompt_text(file: Attachment) -> str:
    """A text file's content, or the address of a file that the provider can't fetch."""
    about = f"Attachment {as_text([file.name or 'with no name'])[1:-1]} ({file.media_type})"
    if file.data is None:
        return f"[{about} is at {file.url}, and could not be opened for you.]"
    return f"[{about} begins.]\n{file.data.decode('utf-8-sig')}\n[The attachment ends.]"
