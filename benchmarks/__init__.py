"""Benchmarks against peers, and the hard cases that the tests share."""
