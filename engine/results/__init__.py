"""The result records of the analyses, and their serialization."""
