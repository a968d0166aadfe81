"""Reaching a head, and building the request for a job: for the commands and the API alike."""
