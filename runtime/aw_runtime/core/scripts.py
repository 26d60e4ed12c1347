"""What matching and searching need to know of writing systems."""

UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar and Khmer
    "\u3005\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Japanese and Chinese
    "\uac00-\ud7af"  # Korean, whose endings are joined to the word before
)
"""The letters of languages in which no space marks a word's end, as ranges for a character class."""
