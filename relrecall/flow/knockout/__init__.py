"""When the last token needs which others."""
