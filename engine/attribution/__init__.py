"""Attributing a prediction to concepts: Shapley shares, global cues and occlusion tests."""
