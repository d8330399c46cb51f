"""The HTML report, which depends only on result records."""
