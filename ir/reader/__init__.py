"""The parser's stages: text to a syntax tree, trees to types and constants, names to ops."""
