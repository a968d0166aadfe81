"""Sweeps: many jobs from one request, with a journal of those that have ended."""
