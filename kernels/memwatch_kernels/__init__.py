"""Attention back ends and fused operations, each with a PyTorch reference."""
