"""Rewrite rules. Each holds for NaN, infinities, signed zero and every dtype that it matches."""
