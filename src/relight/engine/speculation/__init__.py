"""Guessing the next tokens, so that one step can confirm several. A wrong guess costs time, and changes nothing."""
