"""Stateless tensor operations that depend only on torch and Triton."""
