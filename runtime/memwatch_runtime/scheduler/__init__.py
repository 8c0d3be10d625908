"""Decides what each step computes and who holds each KV page. It handles integers, and never a tensor."""
